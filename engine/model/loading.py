"""Loads a model and its processor onto a device, or says in one line why it cannot."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ..download import model_folder
from ..errors import StartupError, one_line
from ..settings import DEFAULT_MODEL, EngineSettings
from .device import choose_device
from .families import Family, family_of
from .memory import MemoryPlan, plan_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    """A supported model on its device, with its processor and its share of memory."""

    # transformers builds these two from a config at run time, so they have no useful static type.
    network: Any
    processor: Any
    family: Family
    processor_kwargs: Mapping[str, object]
    device: torch.device
    memory: MemoryPlan
    end_token_ids: frozenset[int]

    @property
    def context_length(self) -> int:
        return self.memory.context_length


def load_model(settings: EngineSettings) -> LoadedModel:
    device = choose_device(settings.device)
    folder = model_folder(settings.model)
    _fit_threads_to_cores()
    try:
        model = _load(folder, device, settings)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"cannot load model {settings.model}: {one_line(error)}") from error
    logger.info(
        "Loaded %s on %s (%s, CPU threads: %d)",
        settings.model,
        device,
        str(model.network.dtype).removeprefix("torch."),
        torch.get_num_threads(),
    )
    return model


def _load(folder: Path, device: torch.device, settings: EngineSettings) -> LoadedModel:
    if not (folder / "config.json").is_file():
        raise ValueError("it has no config.json")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    family = family_of(config)

    processor = transformers.AutoProcessor.from_pretrained(  # type: ignore[no-untyped-call]
        folder, trust_remote_code=False
    )
    if not processor.chat_template:
        raise ValueError("it has no chat template")
    processor_kwargs = _choose_processor_kwargs(family, device, settings)

    automatic_dtype = "bfloat16" if device.type == "cuda" else "float32"
    network = _load_network(folder, automatic_dtype if settings.dtype == "auto" else settings.dtype)
    network.to(device).eval()
    if device.type == "cpu" and network.dtype == torch.float32:
        _store_by_column(network.get_decoder())
    return LoadedModel(
        network=network,
        processor=processor,
        family=family,
        processor_kwargs=processor_kwargs,
        device=device,
        memory=plan_memory(network, settings),
        end_token_ids=_end_token_ids(network, processor),
    )


def _load_network(folder: Path, dtype: str) -> Any:
    loaded: Any = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    network, report = loaded
    # transformers would fill the gaps with random numbers, and the model would answer nonsense.
    if missing := report["missing_keys"]:
        raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}")
    return network


def _store_by_column(decoder: torch.nn.Module) -> None:
    """The same weights in another order, in which a CPU multiplies a few tokens by them faster."""
    for layer in decoder.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = layer.weight.data.T.contiguous().T


def _fit_threads_to_cores() -> None:
    """torch may count the machine's cores, but a pinned engine owns only some of them."""
    if "OMP_NUM_THREADS" not in os.environ and hasattr(os, "sched_getaffinity"):
        torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))


def _choose_processor_kwargs(
    family: Family, device: torch.device, settings: EngineSettings
) -> dict[str, object]:
    # Others of its family were trained on tiles alone, and write nonsense without them.
    is_first_try = device.type == "cpu" and settings.model == DEFAULT_MODEL
    defaults = family.cpu_processor_kwargs if is_first_try else {}
    asked = settings.mm_processor_kwargs
    if "do_image_splitting" in defaults.keys() - asked.keys():
        logger.info(
            "Image tiling is off on a CPU, where it costs about a minute a page. To read small "
            "print, turn it on: --mm-processor-kwargs '{\"do_image_splitting\": true}'"
        )
    return {**defaults, **asked}


def _end_token_ids(network: Any, processor: Any) -> frozenset[int]:
    ids = network.generation_config.eos_token_id
    if ids is None:
        ids = processor.tokenizer.eos_token_id
    return frozenset(ids if isinstance(ids, list) else [ids])
