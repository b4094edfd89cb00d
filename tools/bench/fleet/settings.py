"""What a run can vary. Importing this needs no extra."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, Field

from limpet.router.config.address import EngineAddress
from limpet.router.config.key import Key
from limpet.router.placement.sticky import PolicyName

PageCase = Literal["repeats", "unique", "long", "in-a-row", "shuffled", "by-question"]
ClipCase = Literal["clips", "copies", "unique-clips"]
AgentCase = Literal["agents", "many-agents", "window-agents"]
Case = Literal[PageCase, ClipCase, AgentCase]
Contender = Literal[
    PolicyName, "send-whole", "plain", "vllm-router", "smg", "batch", "vllm-dp", "vllm-run-batch"
]

CLIP_CASES = get_args(ClipCase)
AGENT_CASES = get_args(AgentCase)
SEND_WHOLE = "send-whole"
PLAIN = "plain"
BATCH = "batch"
VLLM_DP = "vllm-dp"
VLLM_RUN_BATCH = "vllm-run-batch"
PEERS = ("vllm-router", "smg", VLLM_DP)

_CASE_DEFAULTS: dict[Case, dict[str, float]] = {
    "in-a-row": {"pages": 36, "clients": 6},
    "shuffled": {"pages": 36, "clients": 6},
    "by-question": {"pages": 36, "clients": 6},
    "clips": {"questions": 8},
    "copies": {"questions": 8, "clips": 8},
    "many-agents": {"agents": 18, "clients": 12, "pause": 0.2},
}

# Each cache holds 20 of the default model's untiled pages, and the default set is 1.6 times that.
_TWO_SMALL_ENGINES = "--engines=2 --device=cpu --mm-cache-gb=0.00276 --prefix-cache-gb=0.078"


def _check_plain(address: EngineAddress) -> EngineAddress:
    """Refuses an address that a peer could not take, or that a command line would expose."""
    if address.discovery or address.url.password or address != EngineAddress(url=address.url):
        raise ValueError("give a plain URL, with no password or options")
    return address


class FleetBenchSettings(BaseModel):
    """The flags of `limpet bench fleet`."""

    engine: list[Annotated[EngineAddress, AfterValidator(_check_plain)]] = Field(
        default=[], description="A running engine's URL. Repeat for each. With none, see --up."
    )
    engine_api_key: Key | None = Field(default=None, description="The key that they want.")
    up: str = Field(
        default=_TWO_SMALL_ENGINES, description="Flags for the `limpet up` that starts the engines."
    )
    case: list[Case] = Field(
        default=["repeats", "unique", "long"],
        description="repeats, unique (no page twice), long (repeats, with long answers), "
        "or several questions on each page, from cold: in-a-row, shuffled or by-question. "
        "On videos: clips (questions shuffled), copies (of one request, at once) or unique-clips. "
        "With a new screenshot on each turn: agents, "
        "many-agents (more than fit in the KV caches) "
        "or window-agents (which keep only their last four screenshots).",
    )
    contender: list[Contender] = Field(
        default=[],
        description="A policy, send-whole (sticky, with --send-whole), "
        "plain (least-loaded, with --send-whole), vllm-router, smg, "
        "batch (`limpet batch`), or, if --up has --backend vllm, vllm-dp (`vllm serve -dp N`) or "
        "vllm-run-batch. By default, all that can run; the two batch commands only with "
        "by-question or clips, send-whole only with videos or agents, "
        "and plain only with --predict.",
    )
    pages: int = Field(
        default=32,
        ge=1,
        description="The size of the set that pages repeat from; 36 with several questions.",
    )
    questions: int = Field(
        default=4,
        ge=1,
        description="Questions on each page, in the cases that have several; "
        "8 questions on each clip, or 8 copies.",
    )
    clips: int = Field(default=12, ge=1, description="How many videos there are; 8 in copies.")
    agents: int = Field(default=4, ge=1, description="Agents in all; 18 in many-agents.")
    turns: int = Field(default=12, ge=1, description="Each agent's turns.")
    pause: float = Field(
        default=0,
        ge=0,
        allow_inf_nan=False,
        description="The mean seconds that an agent acts between turns; 0.2 in many-agents.",
    )
    requests: int = Field(
        default=96,
        ge=4,
        description="Requests timed in `repeats`; half in `unique`, a quarter in `long`.",
    )
    clients: int = Field(
        default=4,
        ge=1,
        description="How many requests, agents or groups of copies are open at once; "
        "6 with several questions on a page, and 12 in many-agents.",
    )
    predict: bool = Field(
        default=False,
        description="Calibrate `limpet replay` on one engine first, and show its predictions for "
        "sticky and plain beside what they then reach.",
    )
    seed: int = Field(default=0, description="Fixes the files and their order.")
    json_file: Path | None = Field(default=None, description="Write the results here too.")
    plot_file: Path | None = Field(default=None, description="Draw them here too, as PNG or SVG.")

    @property
    def starts_vllm(self) -> bool:
        return not self.engine and bool(re.search(r"--backend[\s='\"]+vllm\b", self.up))

    def for_case(self, case: Case) -> Self:
        """These settings, with the case's own defaults for those that were not given."""
        defaults = _CASE_DEFAULTS.get(case, {})
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})
