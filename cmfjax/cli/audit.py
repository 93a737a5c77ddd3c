"""The reviewer's command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cmfjax.cli.options import (
    METRIC_HELP,
    Bound,
    Encoding,
    FrameName,
    JsonFlag,
    MinScore,
    ModelFile,
    PromptColumn,
    ResponseColumn,
    runs_a_model,
)
from cmfjax.cli.output import fail, progress_bars, say, say_json
from cmfjax.errors import InputError

commands = typer.Typer()
_VERDICTS = {"pass": "pass", "fail": "FAIL", "not_run": "not run"}
_MISROUTED_SHOWN = 5


@commands.command()
@runs_a_model
def audit(
    file: ModelFile,
    base: Annotated[str, typer.Option(help="The original: a hub id, a folder or a .cmf file.")],
    general: Annotated[
        Path | None, typer.Option(help="Prompts that no skill should take. Default: built-in.")
    ] = None,
    examples: Annotated[
        list[str] | None,
        typer.Option(metavar="ID=FILE", help="Your own examples for a skill. Repeatable."),
    ] = None,
    false_accept_bound: Bound = 0.02,
    max_error: Annotated[
        float, typer.Option(min=0, help="Row error allowed where another tool quantised.")
    ] = 0.0,
    tokens: Annotated[
        int, typer.Option("--max-tokens", min=0, help="Greedy tokens that G2 compares.")
    ] = 4,
    frame: FrameName = None,
    metric: Annotated[str, typer.Option(help=METRIC_HELP)] = "auto",
    min_score: MinScore = None,
    allow_incomplete: Annotated[
        bool, typer.Option("--allow-incomplete", help="Exit 0 although some gates were not run.")
    ] = False,
    prompt_column: PromptColumn = None,
    response_column: ResponseColumn = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the trunk against the original and rerun the gates, trusting nothing in FILE.

    It checks the stored hashes; that the weights, architecture, tokenizer, template, stop tokens
    and masks are the original's; that stored reports fit the file; and then G2, G3 and quality. A
    check that is not run, for lack of --examples, also exits 1. Skills in quarantine take no part,
    and prompts in which a grown expert wins are counted apart.

    A tensor must have the original's values, or the bytes that `convert` makes of them. For a file
    from another quantiser, convert the original with that tool and give the result as --base.
    --max-error also admits it, but then proves only closeness. The report lists misrouted prompts,
    so keep it private.
    """
    by_skill = {}
    for pair in examples or []:
        name, _, source = pair.partition("=")
        if not source or name in by_skill:
            raise InputError(f"--examples takes ID=FILE, once for each skill, and not {pair!r}")
        by_skill[name] = source
    from cmfjax.data import Columns
    from cmfjax.gates import audit

    with progress_bars() as progress:
        report = audit(
            file,
            base,
            general,
            by_skill,
            false_accept_bound=false_accept_bound,
            max_error=max_error,
            tokens=tokens,
            metric=metric,
            min_score=min_score,
            allow_incomplete=allow_incomplete,
            frame=frame,
            columns=Columns(prompt_column, response_column, encoding=encoding),
            progress=progress,
        )
    labelled = [(_label(check), check) for check in report["checks"]]
    if as_json:
        say_json(report)
    else:
        width = max(len(label) for label, _ in labelled)
        for label, check in labelled:
            say(f"{_VERDICTS[check['status']]:8} {label:{width}}  {check['summary']}")
            misrouted = check["report"].get("misrouted", []) if check["report"] else []
            for item in misrouted[:_MISROUTED_SHOWN] if check["status"] == "fail" else []:
                say(f"{'':9}line {item['line']} went to {item['target']}: {item['prompt'][:60]!r}")
        if general is None:
            say(
                "\nThe built-in prompts are public, so a file can be fitted to them. Use --general."
            )
    if failed := [label for label, check in labelled if check["status"] == "fail"]:
        fail(f"the audit failed: {', '.join(failed)}")
    if not report["pass"]:
        fail("some gates were not run; give their --examples, or pass --allow-incomplete")


def _label(check: dict[str, Any]) -> str:
    name = check["name"]
    said = f"base model unchanged ({name})" if name in ("trunk", "g2") else name
    return " ".join(filter(None, (check["skill"], said)))
