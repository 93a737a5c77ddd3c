"""Commands on model files."""

from pathlib import Path
from typing import Annotated

import typer

from cmfjax.cli.options import Encoding, ForceFlag, JsonFlag, ModelFile, PromptColumn
from cmfjax.cli.output import fail, progress_bars, say, say_json
from cmfjax.cli.runtime import configure_jax

commands = typer.Typer()


@commands.command()
def convert(
    model: Annotated[str, typer.Option(help="A hub id, ID@REVISION, or a Hugging Face folder.")],
    out: Annotated[Path, typer.Option("--out", "--output", help="The .cmf file to write.")],
    quant: Annotated[
        str,
        typer.Option(help="f32, f16, bf16, q8, q8_2f, q4, q4t or q4tp; auto keeps the source's."),
    ] = "auto",
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Seal a Hugging Face model as a CMF genome.

    It reads one tensor at a time. The type `auto` loses nothing, and widens FP8 to float32. Under a
    quantised type, vectors and routers stay f16, and a matrix whose width is no multiple of 32
    takes 8 bits in place of 4. Weights are widened when they are loaded, unless a command has
    --packed, which saves memory and is slower for batches. pytorch_model.bin needs torch, and a
    tokenizer with no tokenizer.json needs transformers.
    """
    from cmfjax.model import convert

    with progress_bars() as progress:
        convert(model, out, quant, overwrite=force, progress=progress)
    info(out, None, as_json)


@commands.command()
def info(
    file: ModelFile,
    tensors: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="List these tensors.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Describe a model file, its skills and its lineage."""
    from cmfjax import cmf
    from cmfjax.cmf.encoder import describe_layer
    from cmfjax.cmf.summary import summarise

    summary = summarise(cmf.open(file), tensors)
    if as_json:
        say_json(summary)
        return
    arch, genome, router = summary["arch"], summary["genome"], summary["router"]
    say(f"{file}: {summary['bytes']:,} bytes")
    say(
        f"model    {arch['arch_name']}, {arch['num_layers']} layers, "
        f"{summary['parameters']:,} parameters"
    )
    say("tensors  " + ", ".join(f"{count} {dtype}" for dtype, count in summary["dtypes"].items()))
    say(
        f"trunk    {summary['trunk_hash']}"
        + (f", {genome['status']} as {genome['id']}" if genome else "")
    )
    if summary["encoder"]:
        say(f"encoder  {summary['encoder']['name']}")
    if router:
        say(f"router   reads {describe_layer(router['phi_layer'])}, margin {router['margin']}")
    for mask in summary["masks"]:
        say(f"mask     {mask}")
    for skill in summary["skills"]:
        say(f"skill    {skill['id']}: {skill['kind'] or 'v1'}, {skill['status'] or 'no status'}")
        for name, value in skill["overrides"].items():
            say(f"override {skill['id']}: {name} = {value}")
    for event in summary["lineage"]:
        say(f"lineage  {event['seq']} {event['ts']} {event['event']}")
    for tensor in summary.get("tensors", []):
        say(f"tensor   {tensor['name']} {tensor['dtype']} {tensor['shape']}")


@commands.command()
def verify(file: ModelFile, as_json: JsonFlag = False) -> None:
    """Check every stored hash against the file's bytes."""
    from cmfjax import cmf

    opened = cmf.open(file)
    problems = cmf.verify(opened)
    if as_json:
        say_json(
            {
                "file": str(file),
                "tensors": len(opened.tensors),
                "problems": problems,
                "pass": not problems,
            }
        )
    elif not problems:
        say(f"{file}: all hashes match ({len(opened.tensors)} tensors)")
    if problems:
        fail("\n".join(problems))


@commands.command()
def dequant(
    file: ModelFile,
    name: Annotated[str, typer.Option(help="A tensor, or a prefix with --all.")],
    out: Annotated[Path, typer.Option(help="A file, or a folder with --all.")],
    dtype: Annotated[str, typer.Option(help="f32, bf16, or raw for the stored bytes.")] = "f32",
    as_prefix: Annotated[bool, typer.Option("--all", help="Write every matching tensor.")] = False,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a tensor's values as a bare little-endian array, row by row."""
    from cmfjax import cmf
    from cmfjax.cmf.extract import extract

    written = extract(cmf.open(file), name, out, dtype, as_prefix, force)
    if as_json:
        say_json(written)
        return
    for tensor in written:
        say(f"{tensor['name']} {tensor['dtype']} {tensor['shape']} -> {tensor['out']}")


@commands.command()
def export(
    file: ModelFile,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    skill: Annotated[str | None, typer.Option(help="Merge this skill into the weights.")] = None,
    format: Annotated[str, typer.Option(help="hf, peft or gguf.")] = "hf",
    general: Annotated[
        Path | None, typer.Option(help="Prompts for measuring agreement. Default: built in.")
    ] = None,
    allow_inactive: Annotated[
        bool, typer.Option("--allow-inactive", help="Export a skill that has not passed its gates.")
    ] = False,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a folder for transformers, peft or llama.cpp. It has no router, and so no gates."""
    configure_jax()
    from cmfjax.data import Columns, read_prompts
    from cmfjax.model import export

    rows = read_prompts(general, Columns(prompt_column, encoding=encoding)) if general else []
    prompts = [row.prompt for row in rows] or None
    summary = export(
        file, out, skill, general=prompts, format=format, allow_inactive=allow_inactive
    )
    if as_json:
        say_json(summary)
    else:
        say(f"{out}: {summary['notice']}")
