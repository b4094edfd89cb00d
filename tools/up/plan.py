"""Works out which engines `limpet up` is to run: at the start, and after each edit of its file."""

import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, Field

from limpet.engine.settings import EngineSettings
from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile
from limpet.router.config.settings import FLAGLESS, RouterSettings
from limpet.tools.sources import Given, flag

from .builtin import SET_BY_UP, builtin_engines
from .child import Child
from .flags import CommandLine, Flag, read_flags
from .ports import EnginePorts
from .vllm.backend import vllm_engines

Models = tuple[str, ...]  # every name under which one model is served

VLLM_ARGS = "vllm_args"
ONLY_IN_FILE = ("clients", "aliases", VLLM_ARGS)
# An edit of any of these settings restarts the engines.
ENGINE_NAMES = frozenset(
    {*EngineSettings.model_fields, "engines", "engine_api_key", VLLM_ARGS}.difference(SET_BY_UP)
)
ROUTER_OPTIONS = RouterSettings.model_fields.keys() - FLAGLESS


class UpSettings(BaseModel):
    """The options that only `up` has: which kind of engine to start, and how many."""

    backend: Literal["builtin", "vllm"] = Field(
        default="builtin", description="builtin, or vllm to run `vllm serve` processes."
    )
    engines: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="How many engines to start; also -dp or --data-parallel-size. "
        "By default as many as the GPUs hold, or two on a CPU.",
    )


_OWN_FLAGS = {*map(flag, [*UpSettings.model_fields, *ROUTER_OPTIONS, "model", "allow_media_host"])}
# Limpet's flags are kept from vLLM, with two exceptions. vLLM has --log-level too, and --engine is
# not a flag of `up`, so it is refused later with a message of its own.
_NOT_FOR_VLLM = _OWN_FLAGS - {"--engine", "--log-level"}


@dataclass(frozen=True)
class Plan:
    """The engines, by name, and the names of the model that they serve."""

    children: Mapping[str, Child]
    models: Models


@dataclass(frozen=True)
class Override:
    """A setting as the config file has it, and the flag or variable that overrides it."""

    name: str
    written: str = field(repr=False)  # it may be a key
    source: str


@dataclass(frozen=True)
class Planner:
    """Makes plans. Its fields are what no edit can change. A bad setting raises SettingsError."""

    flags: Mapping[str, Any] = field(repr=False)
    line: CommandLine = field(repr=False)
    backend: str
    router: RouterSettings
    inherited: Mapping[str, str] = field(repr=False)
    random_key: str | None = field(repr=False)  # for the engines, unless the operator gives one
    ports: EnginePorts

    def read(self, file: ConfigFile) -> Given:
        return Given(self.flags, ONLY_IN_FILE, file)

    def overridden(self, file: ConfigFile | None) -> set[Override]:
        """Returns the file's settings for engines that a flag or a variable contradicts."""
        if file is None:
            return set()
        given = self.read(file)
        found = {
            Override(name, str(file.values[name]), given.overrides[name])
            for name in ENGINE_NAMES
            if given.contradicts_file(name)
        }
        with suppress(SettingsError):  # `plan` reports a malformed list
            on_line = {each.name: each.values for each in self.line.flags}
            for each in _vllm_args(file):
                if on_line.get(each.name, each.values) != each.values:
                    name = f"{each.name} in {VLLM_ARGS}"
                    found.add(Override(name, str(each.values), "the command line"))
        return found

    def engine_key(self, given: Given) -> str | None:
        chosen = given.parse(RouterSettings, only=["engine_api_key"]).engine_api_key
        return chosen.get_secret_value() if chosen else self.random_key

    def plan(self, given: Given) -> Plan:
        """Returns the engines that these settings ask for. Downloading a model may take minutes."""
        count = given.parse(UpSettings).engines
        in_file = _vllm_args(given.file)
        key = self.engine_key(given)
        if self.backend == "vllm":
            on_line = [each for each in self.line.flags if each.name not in _NOT_FOR_VLLM]
            kept = [each for each in in_file if all(o.name != each.name for o in on_line)]
            children = vllm_engines(
                given,
                [*kept, *on_line],
                _NOT_FOR_VLLM,
                count,
                self.inherited,
                key,
                self.router,
                self.ports,
            )
        else:
            known = map(flag, self.flags.keys() - {"speed"})  # a hidden flag is never suggested
            _refuse_unknown([*self.line.unknown, *in_file], known)
            children = builtin_engines(given, count, self.inherited, key, self.ports)
        by_name = {child.name: replace(child, key=key) for child in children}
        return Plan(by_name, served_names(given))


def served_names(given: Given) -> Models:
    return tuple(given.parse(EngineSettings, only=["model", "served_model_name"]).served_names)


def _vllm_args(file: ConfigFile | None) -> list[Flag]:
    """Reads `vllm_args`, which is a shell-style text, or a list of flags and words."""
    if not file or file.values.get(VLLM_ARGS) is None:
        return []

    def refuse(cause: str) -> SettingsError:
        return SettingsError(str(file.fault((VLLM_ARGS,), f"{VLLM_ARGS}: {cause}")))

    written = file.values[VLLM_ARGS]
    try:
        if isinstance(written, str):
            words = shlex.split(written.replace("\\\n", " "))
        else:
            words = [word for item in written for word in _words_of(item)]
    except ValueError as error:
        raise refuse(str(error)) from None
    flags = list(read_flags(words))
    for each in flags:
        if each.name == "--model":
            raise refuse("expected flags, such as [--max-num-seqs, 8]")
        # The router must know the model's names before an engine does.
        if each.name in _NOT_FOR_VLLM or each.name.startswith("--served-m"):
            raise refuse(f"{each.name} is a setting of this file, so give it a line of its own")
    return flags


def _words_of(item: object) -> list[str]:
    if not isinstance(item, str):
        raise ValueError("each item must be text, so put JSON in quotes")
    found = re.fullmatch(r"(--?[A-Za-z][^\s=]*)\s+(.+)", item.strip(), re.DOTALL)
    if not found:
        return [item]
    return [found[1], found[2]] if found[2].startswith(("{", "[")) else shlex.split(item)


def _refuse_unknown(flags: list[Flag], known: Iterable[str]) -> None:
    if flags:
        close = get_close_matches(flags[0].name, list(known), n=1, cutoff=0.8)
        is_misspelt = close and close[0] != flags[0].name
        hint = f"Did you mean {close[0]}?" if is_misspelt else "vLLM's flags need --backend vllm."
        raise SettingsError(f"No such option: {flags[0].spelling}. {hint}")
