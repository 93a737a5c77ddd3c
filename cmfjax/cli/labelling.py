"""The `classify` command."""

from pathlib import Path
from typing import Annotated

import typer

from cmfjax.cli.options import Encoding, ForceFlag, JsonFlag, ModelFile, PromptColumn
from cmfjax.cli.output import note, progress_bars, say, say_json
from cmfjax.cli.runtime import configure_jax

commands = typer.Typer()


@commands.command()
def classify(
    file: ModelFile,
    rows: Annotated[Path, typer.Option("--input", help="The messages: a table, JSONL or text.")],
    skill: Annotated[str | None, typer.Option(help="Default: any active label skill.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the table here, with the labels as new columns.")
    ] = None,
    always: Annotated[
        bool, typer.Option("--always", help="Decline nothing: give the likeliest label.")
    ] = False,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Label every message of a file. One that the skill declines gets no label.

    It generates nothing, and does not load the backbone. --out writes your table again with the new
    columns, as CSV, TSV, Excel, JSONL, JSON or Parquet. A workbook keeps its sheets and formats. If
    the table has a label or a confidence already, the new names start with predicted_. In a CSV, a
    cell that would run as a formula gets an apostrophe before it.
    """
    configure_jax()
    from cmfjax.data import Columns
    from cmfjax.routing import label_file

    with progress_bars() as progress:
        found = label_file(
            file,
            rows,
            skill=skill,
            decline=not always,
            out=out,
            columns=Columns(prompt_column, encoding=encoding),
            overwrite=force,
            progress=progress,
        )
    if as_json:
        say_json(found)
    elif out is None:
        for row in found:
            declined = row["label"] is None
            say(
                "-\t(declined)"
                if declined
                else f"{row['confidence']:.3f}\t{' '.join(row['label'].split())}"
            )
    labelled = sum(row["label"] is not None for row in found)
    written = f", and wrote {out}" if out else ""
    note(f"Labelled {labelled} of {len(found)} rows, declined {len(found) - labelled}{written}.")
