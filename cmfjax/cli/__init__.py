"""The command line: parse arguments, call one function, print.

Commands import what they need when they run, so that `--help` does not wait for JAX.
"""

import os
import sys

import typer

from cmfjax.cli import audit, files, gates, growth, lookup, replay, running, teaching, traces
from cmfjax.cli.output import note
from cmfjax.errors import CmfjaxError

__all__ = ["main"]

app = typer.Typer(
    help="Teach a model a new skill, and prove what it left unchanged.\n\n"
    "Exit status: 0 for success, 1 for a failed gate or a difference, 2 for bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (teaching, running, files, gates, audit, lookup, growth, traces, replay):
    app.add_typer(group.commands)


def main(args: list[str] | None = None) -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(args, prog_name="cmfjax")
    except CmfjaxError as error:
        note("error: " + " ".join(str(error).split("\n")))
        sys.exit(2)
