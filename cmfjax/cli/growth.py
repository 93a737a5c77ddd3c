"""Commands that grow experts and measure what they touch."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from cmfjax._io.files import refuse_existing, sha256_file, write_json
from cmfjax.cli.options import (
    AlwaysJson,
    Encoding,
    ForceFlag,
    JsonFlag,
    ModelFile,
    PromptColumn,
    PromptFile,
    ResponseColumn,
    SkillId,
    runs_a_model,
)
from cmfjax.cli.output import fail, progress_bars, say, say_json
from cmfjax.errors import InputError

commands = typer.Typer()


@commands.command()
@runs_a_model
def grow(
    file: ModelFile,
    skill_id: SkillId,
    corpus: Annotated[Path, typer.Option("--examples", "--corpus", help="Prompts with responses.")],
    general: Annotated[Path, typer.Option(help="Prompts that the new experts should leave alone.")],
    layers: Annotated[
        str | None, typer.Option(help="Such as 4-7. Default: the last with experts.")
    ] = None,
    experts: Annotated[int, typer.Option(min=1, help="For each layer.")] = 1,
    steps: Annotated[int, typer.Option(min=1)] = 300,
    lr: Annotated[float, typer.Option("--learning-rate", "--lr", min=0)] = 3e-4,
    shell_quantile: Annotated[float, typer.Option(min=0, max=1)] = 0.99,
    shell_target_shift: Annotated[
        float, typer.Option(min=0, max=1, help="Share of general tokens allowed.")
    ] = 0.005,
    prompt_column: PromptColumn = None,
    response_column: ResponseColumn = None,
    encoding: Encoding = None,
    as_json: AlwaysJson = False,
) -> None:
    """Train new experts for a resonance-routed MoE, and append them in quarantine.

    New experts go to the half of the tokens that the old ones fit worst, and train without the
    guard. Each competes only inside its shell: the 0.99 quantile of its errors, narrowed until a
    layer's new experts win at most 0.5% of general tokens. Qwen's MoEs cannot grow.

    G2 covers the prompts in which no grown expert wins: list them with `growth-eval --indices-out`,
    for `logits-compare --only-indices`. --growth or CMF_GROWTH chooses the records that run, and
    CMF_GROWTH_SHELL=off disables the shells.
    """
    from cmfjax import cmf
    from cmfjax.data import Columns, read_examples, read_prompts
    from cmfjax.skills.experts.growth import GrowthRecipe, grow
    from cmfjax.trace.stages import parse_layers

    chosen = (
        sorted(parse_layers(layers, cmf.open(file).header["arch"]["num_layers"]))
        if layers
        else None
    )
    recipe = GrowthRecipe(chosen, experts, steps, lr, shell_quantile, shell_target_shift)
    columns = Columns(prompt_column, response_column, encoding=encoding)
    examples, others = read_examples(corpus, columns), read_prompts(general, columns.if_present())
    with progress_bars() as progress:
        report = grow(file, skill_id, examples, others, recipe, progress)
    say_json(report)


@commands.command()
@runs_a_model
def growth_eval(
    file: ModelFile,
    prompts_jsonl: PromptFile,
    max_tokens: Annotated[
        int, typer.Option(min=0, help="For G2, the same as in dump-logits.")
    ] = 32,
    shell: Annotated[str | None, typer.Option(help="on, off or both.")] = None,
    growth: Annotated[str | None, typer.Option(help="Records to run: active, all or off.")] = None,
    indices_out: Annotated[Path | None, typer.Option(help="Write the rows with no hit.")] = None,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the prompts in which a grown expert wins a token."""
    if shell not in (None, "on", "off", "both"):
        raise InputError("--shell must be on, off or both")
    if indices_out:
        refuse_existing(indices_out, force, [file, prompts_jsonl])
    from cmfjax import cmf
    from cmfjax.data import Columns, read_prompts
    from cmfjax.gates.checks.growth_eval import growth_eval
    from cmfjax.model.settings import Settings

    opened, mounting = cmf.open(file), Settings.resolve(growth=growth).growth
    rows = read_prompts(prompts_jsonl, Columns(prompt_column, encoding=encoding))
    vacuous = not any(
        mounting.mounted(opened.header, layer)
        for layer in range(opened.header["arch"]["num_layers"])
    )
    shells = {None: [mounting.shell], "on": [True], "off": [False], "both": [True, False]}[shell]
    modes = (
        []
        if vacuous
        else [growth_eval(opened, rows, replace(mounting, shell=s), max_tokens) for s in shells]
    )
    run = {
        "model": str(file),
        "prompts": str(prompts_jsonl),
        "prompts_sha256": sha256_file(prompts_jsonl),
        "growth": mounting.mode,
        "path": "per-op",
        "max_tokens": max_tokens,
        "n": len(rows),
    }
    if as_json:
        say_json(run | {"vacuous": vacuous, "modes": modes})
    if vacuous:
        fail("the run is vacuous: no grown expert is mounted; --growth all includes quarantine")
    if indices_out:
        write_json(
            indices_out, run | {"shell": modes[0]["shell"], "indices": modes[0]["no_hit_indices"]}
        )
    for mode in [] if as_json else modes:
        say(
            f"shell {mode['shell']}: {mode['hits']} of {mode['n']} hit; "
            f"upper95 {mode['hit_upper95']:.4f}"
        )
        if moved := mode["hit_divergence"]:
            say(f"  {moved['replies_changed']} replies changed; mean KL {moved['mean_kl']:.4f}")
