"""The sampling defaults that a model's `generation_config.json` supplies, as vLLM reads them."""

import logging
from collections.abc import Mapping

from pydantic import ValidationError

from .parameters import Parameters

logger = logging.getLogger(__name__)

# By their names in the file. `do_sample` is not among them: only a temperature of 0 is greedy.
_PARAMETERS = {
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "repetition_penalty": "repetition_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}


def sampling_defaults(generation_config: Mapping[str, object]) -> dict[str, object]:
    """By a request's names for them. A value that no request could send is left out."""
    defaults = {}
    for key, name in _PARAMETERS.items():
        if (value := generation_config.get(key)) is None:
            continue
        try:
            defaults[name] = getattr(Parameters.model_validate({name: value}), name)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            logger.warning("Ignoring %s in the model's generation_config.json: %s", key, cause)
    if defaults:
        logger.info("Sampling defaults, from the model's generation_config.json: %s", defaults)
    return defaults
