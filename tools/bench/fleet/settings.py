"""What a run can vary. Importing this needs no extra."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from limpet.router.config.address import EngineAddress
from limpet.router.config.key import Key
from limpet.router.placement.sticky import PolicyName

Case = Literal["repeats", "unique", "long", "in-a-row", "shuffled", "by-question"]
Contender = Literal[PolicyName, "vllm-router", "batch", "vllm-dp", "vllm-run-batch"]

BATCH, VLLM_DP, VLLM_RUN_BATCH = "batch", "vllm-dp", "vllm-run-batch"
# In these, each page gets several questions, and the timing starts with cold caches.
QUESTION_CASES = ("in-a-row", "shuffled", "by-question")
_QUESTION_DEFAULTS = {"pages": 36, "clients": 6}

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
        "or several questions on each page, from cold: in-a-row, shuffled or by-question.",
    )
    contender: list[Contender] = Field(
        default=[],
        description="A policy, vllm-router, batch (`limpet batch`), or, if --up has --backend "
        "vllm, vllm-dp (`vllm serve -dp N`) or vllm-run-batch. By default, all that can run; "
        "the two batch commands only with by-question.",
    )
    pages: int = Field(
        default=32,
        ge=1,
        description="The size of the set that pages repeat from; 36 with several questions.",
    )
    questions: int = Field(
        default=4, ge=1, description="Questions on each page, in the cases that have several."
    )
    requests: int = Field(
        default=96,
        ge=4,
        description="Requests timed in `repeats`; half in `unique`, a quarter in `long`.",
    )
    clients: int = Field(
        default=4,
        ge=1,
        description="How many requests are open at once; 6 with several questions.",
    )
    seed: int = Field(default=0, description="Fixes the pages and their order.")
    json_file: Path | None = Field(default=None, description="Write the results here too.")
    plot_file: Path | None = Field(default=None, description="Draw them here too, as PNG or SVG.")

    @property
    def starts_vllm(self) -> bool:
        return not self.engine and bool(re.search(r"--backend[\s='\"]+vllm\b", self.up))

    def for_case(self, case: Case) -> Self:
        """These settings, with the case's own defaults for those that were not given."""
        defaults = _QUESTION_DEFAULTS if case in QUESTION_CASES else {}
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})
