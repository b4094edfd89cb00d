"""An import hook that makes each old name in `moved_names` work, with a DeprecationWarning.

With it, no module of today's holds a line for the sake of an earlier release.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any

from .moved_names import MOVED, RENAMED

_ROOT = "limpet."


def serve_moved_names() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    """Takes over the import of the modules in the tables, and of no other."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        short = fullname.removeprefix(_ROOT)
        if short == fullname or (short not in MOVED and short not in RENAMED):
            return None
        spec = PathFinder.find_spec(fullname, path) or ModuleSpec(fullname, None)
        spec.loader = _Loader(spec.loader)
        return spec


class _Loader(Loader):
    """Runs a module's own source, if it still has any, and then adds its old names."""

    def __init__(self, source: Loader | None) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)  # such as `get_source`, for a debugger

    def exec_module(self, module: ModuleType) -> None:
        short = module.__name__.removeprefix(_ROOT)
        if self._source:
            self._source.exec_module(module)
        if short in MOVED:
            vars(module)["__getattr__"] = _lookup(module, MOVED[short])
        for name, renames in RENAMED.get(short, {}).items():
            for old, new in renames.items():
                _alias(getattr(module, name), old, new)


def _lookup(module: ModuleType, moved: Mapping[str, str]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name == "__all__":  # for `from module import *`
            rest = vars(import_module(_ROOT + moved["*"])) if "*" in moved else vars(module)
            return [each for each in {*moved, *rest} if each[0] not in "_*"]
        if name.startswith("__") or not (place := moved.get(name) or moved.get("*")):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        path, _, new_name = place.partition(":")
        found = getattr(import_module(_ROOT + path), new_name or name)
        _warn(f"{module.__name__}.{name}", f"{_ROOT}{path}.{new_name or name}")
        return found

    return find


def _alias(owner: type, old: str, new: str) -> None:
    """In place, so that the objects which Limpet makes have the old name too."""
    names = f"{owner.__name__}'s {old}", new

    def get(self: object) -> Any:
        _warn(*names)
        return attrgetter(new)(self)

    def put(self: object, value: object) -> None:
        _warn(*names)
        path, _, name = new.rpartition(".")
        setattr(attrgetter(path)(self) if path else self, name, value)

    def accepting_old_keyword(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if old in keywords:
                _warn(*names)
                keywords[new] = keywords.pop(old)
            return method(*arguments, **keywords)

        # Without `__wrapped__`, so that its signature admits the old keyword.
        del update_wrapper(call, method).__wrapped__
        return call

    setattr(owner, old, property(get, put))
    for name, method in list(vars(owner).items()):
        if inspect.isfunction(method) and new in inspect.get_annotations(method):
            setattr(owner, name, accepting_old_keyword(method))


def _warn(old: str, new: str) -> None:
    warnings.warn(f"{old} is deprecated: it is now {new}", DeprecationWarning, stacklevel=3)
