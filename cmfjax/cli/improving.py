"""The `improve` command."""

from pathlib import Path
from typing import Annotated

import typer

from cmfjax.cli.options import METRIC_HELP, ForceFlag, JsonFlag, ModelFile
from cmfjax.cli.output import fail, note, progress_bars, say, say_json
from cmfjax.cli.runtime import cache_folder, configure_jax
from cmfjax.cli.teaching import show_report
from cmfjax.errors import InputError

commands = typer.Typer()


@commands.command()
def improve(
    file: ModelFile,
    skill: Annotated[str, typer.Option("--skill", help="Any version's id.")],
    log: Annotated[Path, typer.Option(help="What `serve --log` wrote.")],
    out: Annotated[Path | None, typer.Option(help="The .cmf file to write.")] = None,
    review: Annotated[
        Path | None,
        typer.Option(help="A sheet to fill in. It is written if it is missing, and else read."),
    ] = None,
    examples: Annotated[
        Path | None, typer.Option(help="What it was taught, if 0.2.0 or earlier taught it.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help=METRIC_HELP)] = None,
    max_rows: Annotated[int, typer.Option(min=1, help="Of traffic, to train on.")] = 8000,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a skill's next version from its traffic, and show that it is no worse.

    A correction is learned if the skill answered it, it is on the skill's topic, or it has the
    skill's form; a new label needs five. A fallback's answer is learned if it is on the topic,
    ended by itself, and is one of the labels or fits the schema; free text needs `good`. A request
    is on the topic if it is nearer to the skill than to general prompts, is not far from every
    label, and has a context that the skill takes.

    For one request the most trusted answer stands, and then the latest. Calling an answer bad
    withdraws it, even after it was learned. The rows become the episodes of a roster of training
    views, with the first examples as its anchors, and the version is trained from the backbone.

    Rows from traffic are mostly the hard ones, so they serve only to compare versions, where a
    declined row scores 0. Every other gate judges the first version's rows. It exits 1 if the
    version is not shown to be as good, or if the log has nothing new.

    A review sheet begins with replies that were marked bad. Then four kinds take turns: the skill
    is sure of another answer than the fallback's, nobody answered, it had little confidence, or
    only the fallback answered.
    """
    configure_jax()
    from cmfjax import improve as improving

    if review and not review.exists():
        rows = improving.write_review(file, skill, log, review)
        said = (
            f"Wrote {rows} requests to {review}. Fill in `good` or `response`, and run this again."
        )
        (note if as_json else say)(said)
        if as_json:
            say_json({"review": str(review), "rows": rows})
        return
    if out is None:
        raise InputError("improve needs --out, the file to write")
    try:
        with progress_bars() as progress:
            report = improving.improve(
                file,
                skill,
                log,
                out,
                review=review,
                examples=examples,
                metric=metric,
                max_rows=max_rows,
                overwrite=force,
                cache=cache_folder("states"),
                progress=progress,
                notify=note,
            )
    except improving.NoNextVersionError as error:
        if as_json:
            say_json({"pass": False, "out": None, "reason": str(error)})
        fail(str(error))
    show_report(report, as_json)
