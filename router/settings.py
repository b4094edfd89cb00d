"""The router's options. Each field is a flag and a `LIMPET_*` variable."""

from collections import Counter
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from .clients.routes import check_extra_path
from .fleet.address import EngineAddress
from .placement.policies import PolicyName

MIB = 2**20


class RouterSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    engine: list[EngineAddress] = Field(
        default=[], description="An engine's URL[,name=NAME][,weight=W]. Repeat for each engine."
    )
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on.")
    policy: PolicyName = Field(
        default="sticky", description="sticky, or to compare with it: round-robin, least-loaded."
    )
    extra_path: list[Annotated[str, AfterValidator(check_extra_path)]] = Field(
        default=[], description="A further path to forward. Repeat for each path."
    )
    max_body_mb: float = Field(default=256, gt=0, description="The largest request body, in MiB.")
    max_buffered_mb: float = Field(
        default=2048, gt=0, description="MiB of request bodies held at once. Past it, clients wait."
    )
    max_in_flight: int | None = Field(
        default=None, ge=1, description="The most requests on one engine. Past it, they wait."
    )
    queue_timeout: float = Field(
        default=300, ge=0, description="Seconds that a request may wait for an engine."
    )
    request_timeout: float = Field(
        default=1800, gt=0, description="Seconds that an engine may go without sending a byte."
    )
    client_timeout: float = Field(
        default=60, gt=0, description="Seconds that a client may stall its upload or its reading."
    )
    shutdown_grace: float = Field(
        default=60, ge=0, description="Seconds that requests get to finish after SIGTERM."
    )
    health_interval: float = Field(
        default=2, gt=0, description="Seconds between health probes of an engine."
    )

    @field_validator("engine")
    @classmethod
    def _names_differ(cls, engines: list[EngineAddress]) -> list[EngineAddress]:
        for name, count in Counter(engine.name for engine in engines).items():
            if count > 1:
                raise ValueError(f"{name} is given {count} times")
        return engines
