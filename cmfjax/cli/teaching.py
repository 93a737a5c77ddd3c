"""The `teach` command."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cmfjax._io.files import Json
from cmfjax.cli.options import (
    METRIC_HELP,
    Coordinator,
    Devices,
    Encoding,
    ForceFlag,
    HostIndex,
    Hosts,
    JsonFlag,
    MinScore,
    PromptColumn,
    ResponseColumn,
    ShardWeights,
)
from cmfjax.cli.output import fail, note, progress_bars, say, say_json
from cmfjax.cli.runtime import cache_folder, configure_jax

if TYPE_CHECKING:
    from cmfjax.teach import TeachConfig

commands = typer.Typer()
_WORSE_SHOWN, _TITLE_WIDTH = 10, 33
MODEL_HELP = "A hub id, a Hugging Face folder or a .cmf file."


@commands.command()
def teach(
    context: typer.Context,
    config: Annotated[Path | None, typer.Argument(help="A TOML file. Flags override it.")] = None,
    model: Annotated[str | None, typer.Option(help=MODEL_HELP)] = None,
    skill_id: Annotated[str | None, typer.Option("--id", help="A name for the skill.")] = None,
    examples: Annotated[Path | None, typer.Option(help="Prompts with responses.")] = None,
    out: Annotated[Path | None, typer.Option(help="The .cmf file to write.")] = None,
    calibration_examples: Annotated[
        Path | None, typer.Option(help="Default: 10% of the examples.")
    ] = None,
    gate_examples: Annotated[
        Path | None, typer.Option(help="Default: 15% of the examples.")
    ] = None,
    general: Annotated[
        Path | None, typer.Option(help="Prompts to leave alone. Default: built in.")
    ] = None,
    general_gate: Annotated[
        Path | None, typer.Option(help="500 or more others. Default: built in.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible URL that answers unanswered prompts.")
    ] = None,
    teacher_model: Annotated[str | None, typer.Option(help="Its model's name.")] = None,
    describe: Annotated[str | None, typer.Option(help="The task, for the teacher.")] = None,
    write_prompts: Annotated[
        int | None, typer.Option(help="For the teacher to write. Default: up to 400 in all.")
    ] = None,
    teacher_calls: Annotated[int | None, typer.Option(help="At most. Default: 2,000.")] = None,
    near_miss: Annotated[
        Path | None, typer.Option(help="Prompts close to the topic, to be left alone.")
    ] = None,
    prompt_column: PromptColumn = None,
    response_column: ResponseColumn = None,
    encoding: Encoding = None,
    system: Annotated[
        str | None, typer.Option(help="A system prompt for examples that have none.")
    ] = None,
    frame: Annotated[
        str | None, typer.Option(help="To learn in. Default: cmf-im-v1 if it serves, or template.")
    ] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Default: on only if the examples hold thinking.")
    ] = None,
    adapter: Annotated[
        Path | None, typer.Option(help="A PEFT LoRA folder to gate, in place of training.")
    ] = None,
    replace: Annotated[
        str | None, typer.Option(help="A skill of the model, to be swapped for this version.")
    ] = None,
    memory_limit: Annotated[
        float | None, typer.Option(help="In GB. Default: what is available.")
    ] = None,
    exclude_general: Annotated[
        list[str] | None,
        typer.Option(help="A topic or word to drop from the built-in prompts; repeatable."),
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="auto (the default), labels, lora, or ffn for cortiq.")
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(
            help="For labels and the router: a hub id, a folder, or none for the backbone."
        ),
    ] = None,
    tune_encoder: Annotated[
        bool, typer.Option("--tune-encoder", help="For this label skill alone. Takes minutes.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what it would read, score and cost, and stop.")
    ] = False,
    steps: Annotated[int | None, typer.Option(help="Train for exactly this many.")] = None,
    epochs: Annotated[
        float | None, typer.Option(help="At most this many. Default: by the data.")
    ] = None,
    max_minutes: Annotated[float | None, typer.Option(help="Stop training after this.")] = None,
    layers: Annotated[int | None, typer.Option(help="How many of the last to train.")] = None,
    rank: Annotated[int | None, typer.Option(help="Of a LoRA skill. Default: 16.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The peak rate.")] = None,
    metric: Annotated[str | None, typer.Option(help=METRIC_HELP)] = None,
    min_score: MinScore = None,
    min_precision: Annotated[
        float | None, typer.Option(help="A label skill declines until its answers are this right.")
    ] = None,
    min_recall: Annotated[
        float | None, typer.Option(help="Of its own requests, to be answered. Default: 0.9.")
    ] = None,
    decline_share: Annotated[
        float | None,
        typer.Option(help="Of its own requests, for a label skill to turn more neighbours away."),
    ] = None,
    precision: Annotated[str | None, typer.Option(help="f32 or bf16.")] = None,
    devices: Devices = None,
    shard_weights: ShardWeights = False,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host_index: HostIndex = None,
    allow_worse: Annotated[
        bool, typer.Option("--allow-worse", help="With --replace: swap even for a worse version.")
    ] = False,
    false_accept_bound: Annotated[
        float | None, typer.Option(help="G3's limit. Default: 0.02.")
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            help="For the order of the data.",
        ),
    ] = None,
    keep_work: Annotated[
        bool, typer.Option("--keep-work", help="Keep OUT.work, for `cmfjax replay training`.")
    ] = False,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Teach a skill, gate it, and write the model with a report.

    It writes the model, its sidecar, OUT.report.html and OUT.report.json. If a gate fails, the exit
    is 1 and the skill is in quarantine; a file with an active skill is then never replaced, and the
    result is OUT.failed.cmf. If the guard stops training, only the report is written. After a
    crash, the same command continues from the last checkpoint, with the same result.

    It needs 10 examples, 6 gate examples, 50 general prompts and 500 for the gate, where near
    copies count once. An example has at most 2,048 tokens; longer ones are named and left out, up
    to a tenth. The 2,000 built-in general prompts are model-written, in 30 languages. The preflight
    names their topics that read like yours, and a later skill inherits the exclusions. Its estimate
    of time can be out by a factor of two, and a run that cannot fit in memory is refused.

    LoRA trains all layers with Muon, at 2e-3 and 4 examples a step, or 8 short ones. An FFN skill
    trains the last three fifths with Adam, at 3e-4 and 16 a step; for a closed set, the last fifth
    at 9e-4. Those rates fall in proportion if the model's weights are smaller than 0.125. A run has
    110,000 tokens in 1 to 6 epochs, at least 60 steps and at most 7,200 examples. It keeps the
    state that scores best on 128 calibration examples, and stops after two scores with no gain. In
    an MoE, an FFN skill owns the shared expert, or else all experts.

    A teacher sees --describe, up to eight answered rows, and the labels. It gets four calls at a
    time, of up to 2,048 tokens, and a file that needs more than --teacher-calls is refused first.
    Busy or failing servers are retried five times. An empty or cut-off answer leaves its row out,
    by name. To ask afresh, delete OUT.teacher.jsonl. OPENAI_API_KEY is sent only to api.openai.com.

    An adapter may have rank_pattern, alpha_pattern, rsLoRA and fused projections. DoRA, biases,
    embeddings, routed experts, and starts that change the backbone are refused by name.

    With --keep-work, the work folder holds your examples as token ids, and checkpoints of about six
    times the skill's size. Replay them on the machine and JAX version that trained.
    """
    from cmfjax.teach import TeachConfig

    given = context.params | {"id": skill_id, "exclude_general": exclude_general or None}
    given |= {"allow_worse": allow_worse or None, "tune_encoder": tune_encoder or None}
    flags = {field.name: given.get(field.name) for field in fields(TeachConfig)}
    if dry_run:
        _show_dry_run(TeachConfig.load(config, flags, id="new-skill", out="new.cmf"), as_json)
    else:
        teach_and_show(TeachConfig.load(config, flags), force, as_json, keep_work)


def _show_dry_run(config: "TeachConfig", as_json: bool) -> None:
    configure_jax()
    from cmfjax.teach import dry_run

    with progress_bars() as progress:
        found = dry_run(config, cache=cache_folder("states"), progress=progress)
    for line in found["lines"]:
        (note if as_json else say)(line)
    if as_json:
        say_json(found)


def teach_and_show(
    config: "TeachConfig", force: bool, as_json: bool, keep_work: bool = False
) -> None:
    configure_jax()
    from cmfjax.teach import teach

    with progress_bars() as progress:
        report = teach(
            config,
            overwrite=force,
            keep_work=keep_work,
            cache=cache_folder("states"),
            progress=progress,
            notify=note,
        )
    show_report(report, as_json)


def show_report(report: Json, as_json: bool) -> None:
    show = note if as_json else say
    for verdict in report["verdicts"]:
        outcome = "pass" if verdict["pass"] else "FAIL"
        show(f"{outcome}  {verdict['title']:<{_TITLE_WIDTH}} {verdict['evidence']}")
    for remark in report["notes"]:
        show(f"note  {remark['topic']:<{_TITLE_WIDTH}} {remark['text']}")
    for row in (report.get("replacement") or {}).get("worse", [])[:_WORSE_SHOWN]:
        show(f"      worse, line {row['line']}: {row['prompt'][:70]!r}")
    show(f"\n{report['claim']}\n")
    for name, status in report.get("skills", {}).items():
        show(f"Skill     {name}: {status}")
    written = {
        "Model": report["out"],
        "Evidence": report["evidence"],
        "Report": report["reports"][0],
    }
    for label, path in written.items():
        if path:
            show(f"{label:<9} {path}")
    if as_json:
        say_json(report)
    if not report["pass"]:
        advice = [f"{v['title']}: {v['advice']}" for v in report["verdicts"] if v["advice"]]
        fail("\n".join([f"{report['skill']} was not activated. What to try:", *advice]))
