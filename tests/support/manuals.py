"""What a manual shows: today's, read from `docs/`, and each release's, as it was recorded."""

import json
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import cmfjax
from tools.reference import commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED = ROOT / "tests" / "promises" / f"manual-{cmfjax.__version__}.json"


def flags_of(command):
    return {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}


def reference_modules():
    return re.findall(r"^::: (.*)", "".join(page.read_text("utf-8") for page in PAGES), re.M)


@cache
def current():
    """`pages` has each page's examples in order, with their languages."""
    texts = {str(page.relative_to(ROOT)): page.read_text("utf-8") for page in PAGES}
    blocks = {n: re.findall(r"```(python|sh|toml)\n(.*?)```", t, re.S) for n, t in texts.items()}
    return {
        "pages": {name: [*map(list, own)] for name, own in blocks.items() if own},
        "flags": sorted(set().union(*map(flags_of, commands().values()))),
        "names": {name: " ".join(import_module(name).__all__) for name in reference_modules()},
    }


def released():
    return json.loads(RELEASED.read_text("utf-8"))


def earlier():
    """That of 0.2.0, whose `examples` are by page and language."""
    return json.loads(RELEASED.with_name("released-manual.json").read_text("utf-8"))
