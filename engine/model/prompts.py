"""From messages to token ids, through the model's own chat template."""

from collections.abc import Sequence

from jinja2 import TemplateError

from ..errors import RequestError, one_line
from ..records import Chat, EncodedMedia, Message, Prompt
from .loading import LoadedModel


class PromptBuilder:
    def __init__(self, model: LoadedModel) -> None:
        self._processor = model.processor
        self._tokenizer = model.processor.tokenizer
        self._context_length = model.context_length
        self._max_characters = model.context_length * max(map(len, self._tokenizer.get_vocab()))

    def render(self, chat: Chat) -> str:
        """The prompt's text, with a placeholder for each image.

        This refuses all that can be refused before any image has cost time.
        """
        try:
            text: str = self._processor.apply_chat_template(
                [_for_template(message) for message in chat.messages], add_generation_prompt=True
            )
        except TemplateError as error:
            raise RequestError(
                f"the model's chat template refuses these messages: {one_line(error)}",
                param="messages",
            ) from error

        if len(text) > self._max_characters:
            raise self._too_long(f"the prompt has {len(text):,} characters")
        placeholder = self._processor.image_token
        if text.count(placeholder) != len(chat.images):
            raise RequestError(
                f"the messages hold {len(chat.images)} images but make "
                f"{text.count(placeholder)} placeholders; text may not contain {placeholder}",
                param="messages",
            )
        self._check_length(len(self._tokenize(text)), chat.sampling.max_tokens)
        return text

    def build(self, text: str, media: Sequence[EncodedMedia], max_tokens: int | None) -> Prompt:
        """Expand the placeholders in rendered `text`, and tokenize it as the processor would."""
        [text], _ = self._processor.get_text_with_replacements(
            [text], [item.expansion for item in media]
        )
        token_ids = self._tokenize(text)
        self._check_length(len(token_ids), max_tokens)
        return Prompt(token_ids, tuple(media))

    def _tokenize(self, text: str) -> tuple[int, ...]:
        start = self._tokenizer.bos_token
        has_start = start is not None and text.startswith(start)
        return tuple(self._tokenizer.encode(text, add_special_tokens=not has_start, verbose=False))

    def _check_length(self, prompt_tokens: int, max_tokens: int | None) -> None:
        if prompt_tokens + (max_tokens or 1) > self._context_length:
            answer = f" and max_tokens is {max_tokens:,}" if max_tokens else ""
            raise self._too_long(f"the prompt has at least {prompt_tokens:,} tokens{answer}")

    def _too_long(self, size: str) -> RequestError:
        # Clients such as LiteLLM and olmOCR look for the words "maximum context length".
        return RequestError(
            f"this model's maximum context length is {self._context_length:,} tokens, but {size}",
            param="messages",
            code="context_length_exceeded",
        )


def _for_template(message: Message) -> dict[str, object]:
    # Always a list of parts: given a bare string, some templates silently drop it.
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in message.parts
    ]
    return {"role": message.role, "content": content}
