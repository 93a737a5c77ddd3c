"""The public interface as data. Run this module to record what has been added to it."""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import sys
from functools import cached_property
from pathlib import Path

import typer

import cmfjax
from cmfjax.cli import app

RECORD = Path(__file__).with_name("interface.json")
# Flax adds these to every module.
_NOT_OURS = ("parent", "name", "scope")


def describe():
    """By public name or command: its arguments, written `by_position`, `optional=`, `*by_name`."""
    found = dict(_commands("cmfjax", typer.main.get_command(app)))
    submodules = [module.name for module in pkgutil.walk_packages(cmfjax.__path__, "cmfjax.")]
    for module_name in ("cmfjax", *submodules):
        if _lists_names(module_name):
            module = importlib.import_module(module_name)
            for name in module.__all__:
                found |= _members(f"{module_name}.{name}", getattr(module, name))
    return dict(sorted(found.items()))


def breaks(recorded, current):
    """Every way in which a program written against `recorded` would fail on `current`."""
    return [
        f"{name}: {why}"
        for name, arguments in recorded.items()
        for why in (_changes(arguments, current[name]) if name in current else ["is gone"])
    ]


def _changes(old, new):
    places = {argument.strip("*="): index for index, argument in enumerate(new)}
    for index, argument in enumerate(old):
        name = argument.strip("*=")
        if name not in places:
            yield f"{name} is gone"
        elif not argument.startswith("*") and (places[name] != index or new[index][0] == "*"):
            yield f"{name} has moved"
    required = {argument.strip("*") for argument in old}
    yield from (
        f"{a} is now required" for a in new if a[-1] != "=" and a.strip("*") not in required
    )


def _lists_names(module_name):
    # Read, not imported: some modules need a GPU library, and one starts the program.
    return "\n__all__ = " in Path(importlib.util.find_spec(module_name).origin).read_text("utf-8")


def _members(name, value):
    yield name, _arguments(value)
    if not inspect.isclass(value) or not value.__module__.startswith("cmfjax"):
        return
    members = dict(vars(value))
    if dataclasses.is_dataclass(value):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(value))
    foreign = _NOT_OURS if hasattr(value, "apply") else ()
    for member, kind in members.items():
        if not member.startswith("_") and member not in foreign:
            is_data = kind is None or isinstance(kind, property | cached_property)
            yield f"{name}.{member}", [] if is_data else _arguments(getattr(value, member))


def _arguments(value):
    # The signatures of errors and enums are Python's, and change with its version.
    if inspect.isclass(value) and issubclass(value, Exception | enum.Enum):
        return []
    if not callable(value) or not getattr(value, "__module__", "").startswith("cmfjax"):
        return []
    return [
        "*" * (p.kind >= p.VAR_POSITIONAL)
        + p.name
        + "=" * (p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        for p in inspect.signature(value).parameters.values()
        if p.name != "self"
    ]


def _commands(name, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p not in arguments]
    yield (
        name,
        [p.name + "=" * (not p.required) for p in arguments]
        + [f"*{flag}" + "=" * (not p.required) for p in options for flag in p.opts],
    )
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


if __name__ == "__main__":
    current = describe()
    checked = RECORD.exists() and "--breaking" not in sys.argv
    if checked and (broken := breaks(json.loads(RECORD.read_text()), current)):
        raise SystemExit("\n".join(broken))
    lines = (f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in current.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
