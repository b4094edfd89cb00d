"""Says which edits of the config file a running router does not act on, and why."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from .file import ConfigFile
from .settings import KEYS, RouterSettings

_RELOADED = {"engines", "clients", "aliases", *KEYS}


def unapplied_edits(
    settings: RouterSettings, first: ConfigFile, edited: ConfigFile, left_to_others: Collection[str]
) -> list[str]:
    """A sentence for each setting that changed since the start, but not in the running router.

    No sentence quotes a value, which may be a key.
    """
    sentences = []
    overrides = settings.overrides
    for name in sorted({*first.values, *edited.values}.difference(left_to_others)):
        written = edited.values.get(name)
        if written == first.values.get(name) or (name in _RELOADED and name not in overrides):
            continue
        if name in overrides and written is None:
            continue  # the file no longer contradicts the flag
        try:
            if name in RouterSettings.model_fields and _is_in_force(settings, name, written):
                continue
        except (ValidationError, OSError):
            sentences.append(_not_in_force(name, "its value is not valid"))
            continue
        if name in overrides:
            sentences.append(overridden_edit(name, overrides[name]))
        else:
            sentences.append(_not_in_force(name, "it needs a restart"))
    return sentences


def overridden_edit(name: str, source: str) -> str:
    return _not_in_force(name, f"{source} overrides the file")


def _not_in_force(name: str, cause: str) -> str:
    return f"The edit of {name} is not in force, since {cause}."


def _is_in_force(settings: RouterSettings, name: str, written: Any) -> bool:
    """Compares what the text means, so that writing out a default changes nothing."""
    field = RouterSettings.model_fields[name]
    if written is None:
        return bool(getattr(settings, name) == field.default)
    if isinstance(field.default, list) and isinstance(written, str):
        written = [written]
    kind: Any = Annotated[field.annotation, field]
    return bool(getattr(settings, name) == TypeAdapter(kind).validate_python(written))
