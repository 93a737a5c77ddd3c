"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from cmfjax.cli.runtime import configure_jax

ModelFile = Annotated[Path, typer.Argument(metavar="FILE", help="A .cmf file.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
SkillId = Annotated[str, typer.Option("--id", help="The skill.")]
Quarantined = Annotated[
    bool, typer.Option("--include-quarantine", help="Let any skill that is not retired win.")
]
Bound = Annotated[
    float, typer.Option(min=0, max=1, help="The limit on the false-accept upper bound.")
]
LookupMode = Annotated[str | None, typer.Option(help="What a table does: answer, context or off.")]
# cortiq's commands of these names always print JSON; the flag is accepted for uniformity.
AlwaysJson = Annotated[
    bool, typer.Option("--json", help="The output is JSON with or without this.")
]
PromptFile = Annotated[Path, typer.Option(help="Prompts, as JSONL, JSON, CSV, TSV or text.")]
PromptColumn = Annotated[str | None, typer.Option(help="The column that holds the prompts.")]
ResponseColumn = Annotated[str | None, typer.Option(help="The column that holds the responses.")]
Encoding = Annotated[
    str | None, typer.Option(help="Of text files that are not UTF-8, such as cp1252.")
]
METRIC_HELP = "auto, labels, exact_match, json, chrf or loss."
MinScore = Annotated[
    float | None, typer.Option(help="The least score. Default: 0.5, and none for free text.")
]
FrameName = Annotated[
    str | None, typer.Option("--frame", help="The chat frame: template, cmf-im-v1, raw or classic.")
]
Packed = Annotated[
    bool, typer.Option("--packed", help="Keep 8-bit and 4-bit weights packed in memory.")
]


def _compute_in(context: typer.Context, name: str | None) -> str | None:
    if name is not None:
        configure_jax()
        from cmfjax.model.settings import computing_in

        context.with_resource(computing_in(name))
    return name


# The option takes effect by itself, for as long as the command runs.
Precision = Annotated[
    str | None, typer.Option(callback=_compute_in, help="f32 (the default) or bf16.")
]
