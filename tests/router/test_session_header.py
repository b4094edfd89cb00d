import pytest

from limpet.router.media.hints import read_hints
from tests.bodies import chat, encode, image
from tests.router.rig import placed


async def test_another_header_can_mark_a_session(rig):
    await rig.start(session_header="X-Trajectory")
    replies = [
        await rig.post(chat(image(n)), headers={"x-trajectory": "t", "x-session-id": str(n)})
        for n in range(10)
    ]
    [(_, reason)] = set(map(placed, replies))
    assert reason == "session"


@pytest.mark.parametrize("none", ["none", "None"])
async def test_with_none_the_copies_of_a_prompt_stay_together(rig, none):
    await rig.start(session_header=none)
    replies = [
        await rig.post(chat(image(1)), headers={"x-session-id": str(n), "none": str(n)})
        for n in range(10)
    ]
    assert {placed(reply)[0] for reply in replies} == {rig.ranking(image(1))[0].name}


def test_the_bodys_session_outranks_the_header_as_in_vllm():
    def session(header, **fields):
        return read_hints(encode(chat(**fields)), session_id=header).session

    extras = {"session_id": "c"}
    assert session("b", session_id="a", vllm_xargs=extras) == session("a") is not None
    assert session("b", session_id="", vllm_xargs=extras) == session("b")
    assert session("", vllm_xargs=extras) == session("c")
    assert session(None, session_id="a") is None
