"""Under `limpet up`, real vLLM fetches clients' URLs only from public or allowed hosts."""

import openai
import pytest

from tests.bodies import at, image_part, user
from tests.cli.process import Server
from tests.media_site import media_site
from tests.vllm.fleets import QUESTION, VARIABLES, client, embed, picture

pytestmark = pytest.mark.timeout(1200)

FLAGS = "--backend vllm -dp 1 --served-model-name thin --max-model-len 4096 --enforce-eager"


def chat(url, part):
    messages = [user(part, QUESTION)]
    reply = client(url).chat.completions.create(
        model="thin", messages=messages, max_tokens=1, temperature=0, logprobs=True
    )
    return [reply.choices[0].logprobs.content[0].logprob]


# vLLM downloads on its event loop for chat, and with a blocking call for embeddings.
@pytest.mark.parametrize(
    ("ask", "flags", "refusal"),
    [
        (chat, "--allow-media-host localhost", "not a public address"),
        (embed, "--runner pooling --convert embed --allowed-media-domains localhost", "allowed"),
    ],
)
def test_only_an_allowed_private_host_is_fetched_from(thin_model, ask, flags, refusal):
    arguments = f"{FLAGS} --dtype float32 {flags}".split()
    with (
        media_site(picture(1)) as site,
        Server("up", thin_model, *arguments, **VARIABLES, VLLM_PLUGINS="") as up,
    ):
        up.wait_until_ready()
        allowed = f"http://localhost:{site.server_port}"
        inline = pytest.approx(ask(up.url, image_part(site.file)), abs=0.001)
        assert ask(up.url, at(f"{allowed}/file")) == inline
        assert ask(up.url, at(f"{allowed}/go?to={allowed}/file")) == inline

        for kind in ("image", "video"):
            with pytest.raises(openai.BadRequestError, match=refusal):
                ask(up.url, at(f"{site.url}/refused", kind))
            with pytest.raises(openai.BadRequestError, match="not a public address"):
                ask(up.url, at(f"{allowed}/go?to={site.url}/refused", kind))
        assert "/refused" not in site.paths
