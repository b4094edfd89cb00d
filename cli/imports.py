"""Imports a command's code with the garbage collector out of the way."""

import gc
from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def import_for_good(name: str) -> ModuleType:
    """What an import makes lasts as long as the process, so collecting it frees nothing.

    The collector would still walk it all many times during the import, and again at exit. With
    torch, that takes seconds.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
