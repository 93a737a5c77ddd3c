"""Commands that write and compare traces."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from cmfjax._io.files import Json, refuse_existing
from cmfjax.cli.options import ForceFlag, FrameName, JsonFlag, ModelFile
from cmfjax.cli.output import fail, note, say, say_json
from cmfjax.cli.runtime import configure_jax
from cmfjax.errors import InputError

commands = typer.Typer()
Prompt = Annotated[str, typer.Option("--prompt", "-p", help="The prompt to run.")]
Folder = Annotated[Path, typer.Option("--out", "--save-tensor-dir", help="A new or empty folder.")]
Stages = Annotated[
    str, typer.Option("--stages", "--save-tensor", help="Stages, with commas, or all.")
]
Layers = Annotated[
    str | None,
    typer.Option("--layers", "--save-tensor-layers", help="Such as 0,4-7. Default: all."),
]
Raw = Annotated[bool, typer.Option("--raw", help="Encode the prompt with no chat frame.")]


@commands.command()
def trace(
    file: ModelFile,
    prompt: Prompt,
    folder: Folder,
    stages: Stages = "all",
    layers: Layers = None,
    route: Annotated[str, typer.Option(help="auto, backbone or a skill.")] = "auto",
    precision: Annotated[
        str, typer.Option(help="f32, bf16, or JAX's highest, high or default.")
    ] = "highest",
    raw: Raw = False,
    frame: FrameName = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Save the stages of one prompt's forward pass as APRT files."""
    if precision not in ("f32", "bf16", "highest", "high", "default"):
        raise InputError(
            f"unknown precision {precision!r}; choose f32, bf16, highest, high or default"
        )
    configure_jax()
    from cmfjax.model import trace_model
    from cmfjax.model.settings import computing_in
    from cmfjax.routing import Lanes
    from cmfjax.trace.stages import parse_layers, parse_stages

    with computing_in("bf16" if precision == "bf16" else "f32"):
        wanted, lanes = parse_stages(stages), Lanes(file, frame=frame)
    precision = lanes.config.precision if precision in ("f32", "bf16") else precision
    chosen = parse_layers(layers, lanes.config.layers)
    [decision] = lanes.decide([prompt], route)
    model = replace(lanes.lane(decision.skill), config=replace(lanes.config, precision=precision))
    ids = lanes.frame.encode(prompt) if raw else model.frame.encode_prompt(prompt)
    details = {"model": str(file), "route": decision.target}
    sidecar = trace_model(
        model, ids, folder, stages=wanted, layers=chosen, details=details, overwrite=force
    )
    if sidecar["capture_changed_logits"]:
        note(
            f"note: capturing changed the logits, by at most {sidecar['capture_max_abs_diff']:.2e}"
        )
    _report_trace(sidecar, folder, as_json)


@commands.command()
def trace_transformers(
    model: Annotated[str, typer.Argument(help="A hub id or a Hugging Face folder.")],
    prompt: Prompt,
    folder: Folder,
    stages: Stages = "all",
    layers: Layers = None,
    raw: Raw = False,
    frame: FrameName = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Save the same stages from transformers, as a reference. Needs torch and transformers."""
    from cmfjax.model import trace_transformers
    from cmfjax.model.hf.checkpoint import Checkpoint
    from cmfjax.model.inspect.transformers_trace import load_transformers
    from cmfjax.trace.stages import parse_layers, parse_stages

    wanted, source = parse_stages(stages), Checkpoint.open(model)
    chosen, framing = parse_layers(layers, source.arch["num_layers"]), source.frames.named(frame)
    ids = framing.encode(prompt) if raw else framing.encode_prompt(prompt)
    sidecar = trace_transformers(
        load_transformers(model), ids, folder, stages=wanted, layers=chosen, overwrite=force
    )
    _report_trace(sidecar, folder, as_json)


def _report_trace(sidecar: Json, folder: Path, as_json: bool) -> None:
    if as_json:
        say_json(sidecar)
    else:
        say(f"{folder}: {len(sidecar['stages'])} tensors for {len(sidecar['token_ids'])} tokens")


@commands.command()
def diff(
    a: Annotated[Path, typer.Argument(help="The reference: an APRT file or folder.")],
    b: Path,
    atol: Annotated[
        float | None, typer.Option(help="Absolute tolerance. Default: bitwise.")
    ] = None,
    rtol: Annotated[float | None, typer.Option(help="Tolerance relative to A's value.")] = None,
    stages: Annotated[str | None, typer.Option(help="Compare only these, with commas.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw error by layer into this file.")] = None,
    limit: Annotated[
        int, typer.Option(min=0, help="Differing stages to list; 0 for all stages.")
    ] = 12,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the first layer and stage at which two traces differ.

    With a tolerance, values agree when |a - b| <= atol + rtol |a|, and NaN agrees with NaN; expert
    ids never take one. Errors are over the pairs that are both finite, and relative to the larger
    value. Files hold float32, but an exact comparison also sees a difference in wider values, by
    the sidecar's SHA-256.
    """
    from cmfjax.trace import diff
    from cmfjax.trace.compare import describe_place

    if plot:
        refuse_existing(plot, force, [a, b])
    report = diff(a, b, atol=atol, rtol=rtol, stages=stages)
    if plot:
        from cmfjax.trace.plot import plot_errors

        plot_errors(report, plot)
    for remark in report["notes"]:
        note(f"note: {remark}")
    rows = report["stages"]
    unequal = [row for row in rows if row["status"] != "equal"]
    if as_json:
        say_json(report)
    else:
        _print_table(unequal[:limit] if limit else rows)
        say(f"{len(rows) - len(unequal)} of {len(rows)} stages are equal")
    if first := report["first_divergence"]:
        fail(f"first divergence: {describe_place(first)} ({first['status'].replace('_', ' ')})")


def _print_table(rows: list[Json]) -> None:
    layout = "{:>5}  {:<18} {:<16} {:>9} {:>9} {:>9} {:>10} {:>10}  {}"
    if rows:
        say(
            layout.format(
                "layer",
                "stage",
                "status",
                "max abs",
                "max rel",
                "RMS",
                "cosine",
                "non-finite",
                "worst",
            )
        )
    for row in rows:
        cells = [*[""] * 5, f"lengths {row['count_a']} and {row['count_b']}"]
        if "rms" in row:
            worst = row["worst"]
            cells = [
                *(f"{row[key]:.2e}" for key in ("max_abs", "max_rel", "rms")),
                "" if row["cosine"] is None else f"{row['cosine']:.7f}",
                f"{row['non_finite_a']}/{row['non_finite_b']}",
                f"{worst.get('position', worst['index'])}: {worst['a']:.7g} and {worst['b']:.7g}"
                if worst
                else "",
            ]
        say(
            layout.format(
                "-" if row["layer"] is None else row["layer"], row["stage"], row["status"], *cells
            )
        )
