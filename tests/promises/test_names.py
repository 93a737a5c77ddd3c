"""What the released manual names is still there, unless the changelog says what replaces it."""

import re
from importlib import import_module
from types import ModuleType

import pytest

from tests.support import manuals
from tools import reference

UPGRADING = (manuals.ROOT / "CHANGELOG.md").read_text("utf-8").split("\n## ")[1]


@pytest.mark.parametrize("manual", [manuals.earlier, manuals.released])
def test_released_names_and_flags(manual):
    released, flags = manual(), map(manuals.flags_of, reference.commands().values())
    gone = {*released["flags"]}.difference(*flags) | {
        name
        for module, names in released["names"].items()
        for name in names.split()
        if not hasattr(import_module(module), name)
    }
    assert gone <= {*re.findall(r"[\w-]+", UPGRADING)}


def test_every_command_of_the_earlier_manual_takes_its_flags():
    pages = manuals.earlier()["examples"].values()
    shell = "".join(block for page in pages for block in page.get("sh", ()))
    lines = re.findall(
        r"^(cmfjax (?:replay )?[a-z][\w-]*)([^#\n]*)", shell.replace("\\\n", " "), re.MULTILINE
    )
    known = reference.commands()
    assert len(lines) > 30
    for name, rest in lines:
        assert {*re.findall(r" (--[\w-]+)", rest)} <= manuals.flags_of(known[name]), name


def test_only_what_the_reference_shows_is_public():
    source, shown = manuals.ROOT / "cmfjax", manuals.reference_modules()
    listing = {
        ".".join(path.relative_to(manuals.ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in source.rglob("*.py")
        if "\n__all__ = " in path.read_text("utf-8")
    }
    assert listing == {"cmfjax", *shown}
    for name in (name for name in shown if name.count(".") == 1):
        package = import_module(name)
        offered = {
            key
            for key, value in vars(package).items()
            if getattr(value, "__module__", "").startswith("cmfjax")
            and not (key.startswith("_") or isinstance(value, ModuleType))
        }
        assert not hasattr(package, "__path__") or offered <= {*package.__all__}


def test_the_reference_is_what_the_code_gives():
    for name, text in reference.pages().items():
        assert (reference.FOLDER / name).read_text("utf-8") == text, "run python -m tools.reference"


def test_every_flag_that_the_manual_names_exists():
    text = "".join(page.read_text("utf-8") for page in manuals.PAGES)
    inline = {*re.findall(r"`(?:cmfjax )?(?:[a-z-]+ )?(--[a-z][\w-]*)", text)}
    assert inline <= {*manuals.current()["flags"], "--help"}
