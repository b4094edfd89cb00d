"""The options of `limpet check`, other than those that name a router."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, FilePath

from limpet.router.config.address import RankCount
from limpet.router.config.key import Key
from limpet.router.config.settings import Addresses


class CheckSettings(BaseModel):
    """Which engines to check, if not a router's, and how much work a check may give one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    engine: Addresses = Field(
        default=[], description="An engine to check in place of a router. Repeat for each engine."
    )
    data_parallel_size: RankCount | None = Field(
        default=None, description="Treat each engine as this many ranks of one vLLM server."
    )
    engine_api_key: Key | None = Field(default=None, description="The key to send to engines.")
    admin_key: Key | None = Field(
        default=None, description="The router's admin key, with which every test can run."
    )
    engine_ca_file: FilePath | None = Field(
        default=None, description="A further certificate authority to trust for HTTPS engines."
    )
    # vLLM's default batch, which sizes its encoder cache, is at most 16,384 tokens.
    other_tokens: int = Field(
        default=20_000,
        ge=0,
        le=1_000_000,
        description="Tokens of other images to send before the later repeats. 0 skips those.",
    )
    other_seconds: float = Field(
        default=60, gt=0, le=3600, description="Stop sending other images after this long."
    )
    times_file: Path | None = Field(
        default=None,
        description="In place of the check, time one engine, for `limpet replay --calibrate-on`.",
    )
    sample: list[FilePath] = Field(
        default=[], description="A typical picture or video of yours, to time there. Repeatable."
    )
