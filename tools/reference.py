"""Write the manual's pages on commands and settings from the code.

python -m tools.reference
"""

import ast
import inspect
from dataclasses import MISSING, fields
from html import escape
from itertools import pairwise
from pathlib import Path

import typer

from cmfjax.cli import app
from cmfjax.teach import TeachConfig

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
_NOTICE = "<!-- Written by `python -m tools.reference`. Change the code, and run that. -->\n"


def commands(command=None, name="cmfjax"):
    command = command or typer.main.get_command(app)
    found = {name: command}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def _table(heading, rows):
    cells = ((f"`{name}`", escape(text, False).replace("|", "&#124;")) for name, text in rows)
    lines = [f"| {heading} | Meaning |", "|---|---|", *(f"| {a} | {b} |" for a, b in cells)]
    return "\n".join(lines) + "\n"


def _with_default(text, default):
    is_shown = default is not MISSING and default is not None and default is not False
    is_shown = is_shown and default != () and "default" not in text.lower()
    return " ".join([*text.split(), *[f"Default: `{default}`."] * is_shown])


def _describe(name, command):
    rows, usage = [], [name]
    for param in command.params:
        is_option = param.opts[0].startswith("-")
        spelling = (
            ", ".join([*param.opts, *param.secondary_opts]) if is_option else param.name.upper()
        )
        if param.required or not is_option:
            own = f"{param.opts[0]} ..." if is_option else spelling
            usage.append(own if param.required else f"[{own}]")
        if not param.hidden:
            rows.append((spelling, _with_default(param.help or "", param.default)))
    text = escape(inspect.cleandoc(command.help), False)
    title = name.removeprefix("cmfjax ")
    return f"## {title}\n\n`{' '.join(usage)}`\n\n{text}\n\n{_table('Argument', rows)}"


def _field_docstrings():
    for base in TeachConfig.__mro__[:-1]:
        for field, after in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                yield field.target.id, after.value.value


def pages():
    listed = commands()
    leaves = (_describe(*pair) for pair in listed.items() if not hasattr(pair[1], "commands"))
    flags = {p.opts[0][2:].replace("-", "_"): p.help for p in listed["cmfjax teach"].params}
    meanings = flags | {name: f"{text} It has no flag." for name, text in _field_docstrings()}
    settings = ((f.name, _with_default(meanings[f.name], f.default)) for f in fields(TeachConfig))
    return {
        "commands.md": "\n".join([_NOTICE, "# Commands\n", app.info.help + "\n", *leaves]),
        "settings.md": f"{_NOTICE}\n# Settings\n\n`teach` takes these in a TOML file, whose paths "
        "are relative to it, and in `TeachConfig`. Flags override the file.\n\n"
        + _table("Setting", sorted(settings)),
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, "utf-8")
