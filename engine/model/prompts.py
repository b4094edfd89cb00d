"""From messages to token ids, through the model's own chat template."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jinja2 import TemplateError
from transformers import ProcessorMixin

from ..errors import RequestError, one_line
from ..records import Chat, EncodedMedia, Kind, MediaRef, Message, Prompt
from .loading import LoadedModel
from .prompt_tokenizer import PromptTokenizer

_LONGEST_VARIABLES = 65_536


@dataclass(frozen=True)
class Draft:
    """A prompt with a placeholder for each of `media`, which are in the prompt's order."""

    text: str = field(repr=False)
    token_ids: tuple[int, ...] = field(repr=False)
    media: tuple[MediaRef, ...]
    max_tokens: int | None = None  # as asked; an answer ends sooner if the context fills


class PromptBuilder:
    """Applies the chat template and tokenizes. A prompt that it returns fits the context."""

    def __init__(self, model: LoadedModel) -> None:
        self._processor = processor = model.processor
        self._context_length = model.context_length
        self._placeholders: dict[Kind, str] = {
            kind: getattr(processor, f"{kind}_token") for kind in model.family.kinds
        }
        self._tokenizer = PromptTokenizer(
            processor.tokenizer, str(processor.chat_template), self._placeholders.values()
        )
        self._template_words = frozenset(re.findall(r"\w+", str(processor.chat_template)))
        # These would reach transformers as options, or replace what it gives the template.
        options = inspect.signature(ProcessorMixin.apply_chat_template).parameters
        self._reserved = {"messages", *options, *processor.tokenizer.special_tokens_map}
        self._max_characters = model.context_length * self._tokenizer.longest_token

    def draft(self, chat: Chat) -> Draft:
        """Apply the template, and refuse all that can be refused without a look at the media."""
        parts = (part for message in chat.messages for part in message.parts)
        characters = sum(len(part) for part in parts if isinstance(part, str))
        if characters > self._max_characters:
            raise self._too_long(f"the prompt has {characters:,} characters")
        text = self._render(chat)
        media = self._in_prompt_order(chat.media, text)
        draft = Draft(text, self._tokenizer.encode(text), media, chat.sampling.max_tokens)
        self.require_room(draft, len(draft.token_ids))
        return draft

    def count_known(self, draft: Draft, expansions: Sequence[str | None]) -> int:
        """The prompt's tokens, less those of the items whose expansion is not known yet."""
        texts, unknown = [], 0
        for item, expansion in zip(draft.media, expansions, strict=True):
            texts.append(expansion or self._placeholders[item.kind])
            if not expansion:
                unknown += self._tokenizer.count(texts[-1])
        return len(self._expand(draft, texts)) - unknown

    def build(self, draft: Draft, media: Sequence[EncodedMedia]) -> Prompt:
        token_ids = self._expand(draft, [item.expansion for item in media])
        self.require_room(draft, len(token_ids))
        return Prompt(token_ids, tuple(media))

    def has_room(self, draft: Draft, prompt_tokens: int) -> bool:
        """Whether one token of an answer fits too. Clients often ask for the whole context."""
        return prompt_tokens < self._context_length

    def require_room(self, draft: Draft, prompt_tokens: int) -> None:
        if not self.has_room(draft, prompt_tokens):
            raise self._too_long(f"the prompt alone has at least {prompt_tokens:,} tokens")

    def _render(self, chat: Chat) -> str:
        variables = self._variables(chat.template_kwargs)
        try:
            text: str = self._processor.apply_chat_template(
                [self._for_template(message) for message in chat.messages],
                add_generation_prompt=chat.ending == "new turn",
                continue_final_message=chat.ending == "continued",
                **variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestError(
                f"the model's chat template refuses these messages: {one_line(error)}",
                param="messages",
            ) from error
        return text

    def _variables(self, given: Mapping[str, object]) -> dict[str, object]:
        """As in vLLM, one that the template never reads is dropped. Text in them stays text."""
        name = "chat_template_kwargs"
        if reserved := self._reserved.intersection(given):
            raise RequestError(f"{name}: a request cannot set {min(reserved)}", param=name)
        if len(json.dumps(given)) > _LONGEST_VARIABLES:
            raise RequestError(f"{name}: over {_LONGEST_VARIABLES:,} characters", param=name)
        return {key: self._escaped(given[key]) for key in self._template_words.intersection(given)}

    def _escaped(self, value: object) -> object:
        match value:
            case str():
                return self._tokenizer.escape(value)
            case list():
                return list(map(self._escaped, value))
            case dict():
                return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return value

    def _for_template(self, message: Message) -> dict[str, object]:
        # Always a list of parts: given a bare string, some templates silently drop it.
        content = [
            {"type": "text", "text": self._tokenizer.escape(part)}
            if isinstance(part, str)
            else {"type": part.kind}
            for part in message.parts
        ]
        return {"role": message.role, "content": content}

    def _in_prompt_order(self, media: Sequence[MediaRef], text: str) -> tuple[MediaRef, ...]:
        """A template keeps the order within a kind, but may put one kind before the other."""
        by_place: dict[int, MediaRef] = {}
        for kind, placeholder in self._placeholders.items():
            items = [item for item in media if item.kind == kind]
            places = [match.start() for match in re.finditer(re.escape(placeholder), text)]
            if len(places) != len(items):
                raise RequestError(
                    f"the model's chat template makes room for {len(places)} of the {len(items)} "
                    f"{kind}s in these messages; send them in user messages",
                    param="messages",
                )
            by_place.update(zip(places, items, strict=True))
        return tuple(by_place[place] for place in sorted(by_place))

    def _expand(self, draft: Draft, expansions: Sequence[str]) -> tuple[int, ...]:
        by_kind: dict[Kind, list[str]] = {"image": [], "video": []}
        for item, expansion in zip(draft.media, expansions, strict=True):
            by_kind[item.kind].append(expansion)
        [text], _ = self._processor.get_text_with_replacements(
            [draft.text], by_kind["image"], by_kind["video"]
        )
        return self._tokenizer.encode(text)

    def _too_long(self, size: str) -> RequestError:
        # Clients such as LiteLLM and olmOCR look for the words "maximum context length".
        return RequestError(
            f"this model's maximum context length is {self._context_length:,} tokens, but {size}",
            param="messages",
            code="context_length_exceeded",
        )
