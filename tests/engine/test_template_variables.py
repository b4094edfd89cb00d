"""`chat_template_kwargs`"""

import pytest

from limpet.engine.errors import RequestError
from limpet.engine.model.loading import load_model
from limpet.engine.model.prompts import PromptBuilder
from limpet.engine.records import Chat, Message, SamplingParams
from limpet.engine.settings import EngineSettings

from .tiny_model import save_tiny_model


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("model"))
    model = load_model(EngineSettings(model=str(folder), device="cpu"))
    model.processor.chat_template += "{% if thinks %}<{{ notes[0].text }}>{% endif %}"
    builder, messages = PromptBuilder(model), (Message("user", ("Hi",)),)
    return lambda **given: builder.draft(Chat(messages, SamplingParams(), template_kwargs=given))


def test_those_that_the_template_reads_reach_it_and_the_rest_are_dropped(draft):
    assert draft(thinks=True, notes=[{"text": "so"}]).text == draft().text + "<so>"
    assert draft(thinks=False, padding=True, enable_thinking=False).text == draft().text


def test_text_in_them_stays_text(draft):
    plain, hostile = (draft(thinks=True, notes=[{"text": text}]) for text in ("1234567", "<image>"))
    assert len(hostile.token_ids) == len(plain.token_ids)


@pytest.mark.parametrize(
    "given",
    [{"chat_template": "x"}, {"tokenize": True}, {"messages": []}, {"notes": "a" * 70_000}],
    ids=lambda given: next(iter(given)),
)
def test_they_cannot_steer_transformers_or_be_huge(draft, given):
    with pytest.raises(RequestError, match="chat_template_kwargs"):
        draft(**given)
