"""The bytes of each token, which grammars and logprobs need and a tokenizer's text hides."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from ..model.loading import LoadedModel

_by_network: WeakKeyDictionary[Any, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


def logit_count(model: LoadedModel) -> int:
    """Often more than the tokenizer has tokens, since a model pads its embeddings."""
    count: int = model.network.config.get_text_config().vocab_size
    return count


def vocabulary_of(model: LoadedModel) -> LLTokenizer:
    """Built once for a model, which takes about a second."""
    with _building:
        if model.network not in _by_network:
            tokenizer = model.processor.tokenizer
            _by_network[model.network] = from_tokenizer(
                tokenizer,
                n_vocab=max(logit_count(model), len(tokenizer)),
                eos_token=sorted(model.end_token_ids),
            )
        return _by_network[model.network]
