"""A program written against a release still runs. `released/` lists what each one offered."""

import ast
import inspect
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.bodies import chat, encode, image

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def released_modules():
    for file in sorted((Path(__file__).parent / "released").glob("*.txt")):
        modules = {}
        for line in file.read_text().splitlines():
            if line.startswith("limpet"):
                entries = modules[line] = []
            else:
                entries.append(line.strip())
        for module, entries in modules.items():
            yield pytest.param(module, entries, id=f"{file.stem}-{module}")


def names(parameters):
    return [parameter.arg for parameter in parameters]


def check_arguments(target, released, skipped):
    """Binds the old arguments as a caller might: the fewest, all in order, and all by name."""
    old = ast.parse(f"def _({released}: ...").body[0].args
    signature, first = inspect.signature(target), [None] * skipped
    positional = names([*old.posonlyargs, *old.args])
    needed = [each.arg for each, d in zip(old.kwonlyargs, old.kw_defaults, strict=True) if not d]
    signature.bind(
        *first, *positional[: len(positional) - len(old.defaults)], **dict.fromkeys(needed)
    )
    keywords = dict.fromkeys(names(old.kwonlyargs))
    bound = signature.bind(*first, *positional, **keywords).arguments
    assert all(name == value for name, value in bound.items() if isinstance(value, str))
    signature.bind(*first, *old.posonlyargs, **dict.fromkeys(names(old.args)), **keywords)


@pytest.mark.parametrize(("module", "entries"), list(released_modules()))
def test_every_released_name_takes_its_old_arguments(module, entries):
    if "engine" in module.split(".")[:3] and find_spec("torch") is None:
        pytest.skip("needs the engine extra")
    for entry in entries:
        path, _, arguments = entry.partition("(")
        name, _, member = path.partition(".")
        target, is_unbound = getattr(import_module(module), name), False
        if member:
            is_unbound = inspect.isfunction(inspect.getattr_static(target, member))
            target = getattr(target, member)
        if arguments and not isinstance(target, property):  # an alias of a method is a property
            check_arguments(target, arguments, skipped=is_unbound)


def test_an_old_name_is_the_new_object_and_warns_the_caller():
    from limpet.router.media.hints import RoutingHints

    with pytest.deprecated_call(match="now limpet.router.media.hints.RoutingHints") as warned:
        from limpet.router.media.clues import Clues
    assert Clues is RoutingHints
    assert warned[0].filename == __file__
    with pytest.raises(ImportError):
        from limpet.router.media.clues import Nothing  # noqa: F401


def test_old_keywords_and_attributes_reach_the_new_ones():
    from limpet.bench.replay.records import Request
    from limpet.router.media.clues import read_clues
    from limpet.router.placement.sticky import Sticky

    hints = read_clues(encode(chat(image(1))))
    with pytest.deprecated_call(match="clues is deprecated"):
        request = Request(clues=hints)
    assert request.clues is request.hints is hints
    assert Sticky()(clues=hints, fleet_size=2).key == hints.media[0]


def test_an_old_attribute_reaches_into_the_part_that_now_holds_it():
    from limpet.router.fleet.engine import Engine
    from tests.router.machines import location

    engine = Engine(location("a"), None)
    engine.last_success = 5
    assert (engine.record.last_success, engine.last_success, engine.strikes) == (5, 5, 0)


def test_a_star_import_of_an_old_module_works():
    found = {}
    exec("from limpet.router.clients.intake import *", found)
    assert {"Intake", "read_small"} <= found.keys()


def test_limpet_itself_uses_no_old_name():
    program = "import limpet.cli.up, limpet.cli.bench, limpet.cli.replay, limpet.cli.where"
    subprocess.run([sys.executable, "-Werror::DeprecationWarning", "-c", program], check=True)


def test_no_folder_of_a_clone_hides_the_installed_package():
    assert not (Path(__file__).parent.parent / "limpet" / "__init__.py").exists()
