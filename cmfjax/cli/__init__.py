"""The command line: parse arguments, call one function, print.

Commands import what they need when they run, so that `--help` does not wait for JAX.
"""

import os
import re
import signal
import sys
import warnings
from typing import Annotated, NoReturn

import typer

import cmfjax
from cmfjax.cli import (
    audit,
    demo,
    files,
    gates,
    growth,
    improving,
    labelling,
    lookup,
    replay,
    running,
    serving,
    teaching,
    traces,
)
from cmfjax.cli.output import note
from cmfjax.cli.runtime import forget_damaged_program
from cmfjax.cli.sections import InSections
from cmfjax.cli.variables import cortiq_variables
from cmfjax.errors import CmfjaxError

# XLA raises one type of error for everything.
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)
_INTERRUPTED = 128 + signal.SIGINT

app = typer.Typer(
    cls=InSections,
    help="Teach a model a new skill, and prove what it left unchanged.\n\n"
    "Exit status: 0 for success, 1 for a failed gate or a difference, 2 for bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (
    demo,
    teaching,
    improving,
    running,
    labelling,
    serving,
    files,
    gates,
    audit,
    lookup,
    growth,
    traces,
    replay,
):
    app.add_typer(group.commands)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cmfjax {cmfjax.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    context.with_resource(cortiq_variables())


def main(args: list[str] | None = None) -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(args, prog_name="cmfjax")
    except CmfjaxError as error:
        _stop(str(error))
    except OSError as error:
        # What could not be written would fail again when Python flushes it at exit.
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _stop(f"{error.filename or 'the output'}: {error.strerror or error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        _stop("out of memory; free some, or use a smaller model, fewer prompts or --packed")
    except SystemExit as stopped:
        if stopped.code == _INTERRUPTED:
            note("\nInterrupted. No output is half-written. `teach` continues when run again.")
        raise


def _show_warning(message: object, *_: object, **__: object) -> None:
    if not forget_damaged_program(str(message)):
        note(f"warning: {message}")


def _stop(cause: str) -> NoReturn:
    note("error: " + " ".join(cause.split("\n")))
    sys.exit(2)
