"""What a manual shows: today's, read from `docs/`, and the latest release's, as it was recorded."""

import json
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import typer

from cmfjax.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = ROOT / "tests" / "promises" / "released-manual.json"


def commands(command=None, name="cmfjax"):
    command = command or typer.main.get_command(app)
    found = {name: command}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def flags_of(command):
    return {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}


def reference_modules():
    pages = "".join(page.read_text() for page in sorted((ROOT / "docs" / "api").iterdir()))
    return re.findall(r"^::: (.*)", pages, re.MULTILINE)


@cache
def current():
    texts = {page.name: page.read_text("utf-8") for page in PAGES}
    mentioned = {*re.findall(r"--[a-z][\w-]*", "".join(texts.values()))}
    return {
        "examples": {
            name: {
                language: blocks
                for language in ("python", "sh", "toml")
                if (blocks := re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))
            }
            for name, text in texts.items()
        },
        "flags": sorted(mentioned & set().union(*map(flags_of, commands().values()))),
        "names": {name: " ".join(import_module(name).__all__) for name in reference_modules()},
    }


@cache
def released():
    return json.loads(RELEASED.read_text("utf-8"))


def editions(*pages):
    """The examples of each manual, as parameters of a test. Those that are the same run once."""
    now, then = ({p: manual["examples"][p] for p in pages} for manual in (current(), released()))
    return [pytest.param(now, id="current"), *[pytest.param(then, id="released")] * (then != now)]
