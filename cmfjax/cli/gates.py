"""Commands that fit the router, measure gates and change a skill's status."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

from cmfjax._io.files import Json, read_bytes, read_json_object, sha256_file
from cmfjax.cli.options import (
    METRIC_HELP,
    AlwaysJson,
    Bound,
    Encoding,
    ForceFlag,
    FrameName,
    JsonFlag,
    LookupMode,
    MinScore,
    ModelFile,
    Packed,
    PromptColumn,
    PromptFile,
    Quarantined,
    ResponseColumn,
    Rows,
    SkillId,
    runs_a_model,
)
from cmfjax.cli.output import fail, note, progress_bars, say, say_json
from cmfjax.cli.route_text import route_eval_lines

commands = typer.Typer()


@commands.command()
@runs_a_model
def route_fit(
    file: ModelFile,
    skill_id: SkillId,
    skill_prompts: Annotated[
        Path,
        typer.Option("--examples", "--skill-prompts", help="Prompts that the skill should take."),
    ],
    general_prompts: Annotated[
        Path,
        typer.Option("--general", "--general-prompts", help="Prompts that it should leave alone."),
    ],
    near_miss: Annotated[
        Path | None, typer.Option(help="Prompts close to its topic that it should leave alone.")
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(help="To store and read. Default: the file's, or the backbone.")
    ] = None,
    phi_layer: Annotated[int | None, typer.Option(min=0)] = None,
    rank: Annotated[int | None, typer.Option("--router-rank", "--rank", min=1)] = None,
    margin: Annotated[float | None, typer.Option(min=0)] = None,
    target_fpr: Annotated[
        float | None, typer.Option(min=0, max=1, help="Share of skill prompts to reject as novel.")
    ] = None,
    max_prompts: Annotated[
        int, typer.Option("--max", min=0, help="For each set; 0 for all.")
    ] = 4000,
    false_accept_bound: Bound = 0.02,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    as_json: AlwaysJson = False,
) -> None:
    """Fit the router. It finds the layer, rank, margin and novelty limit that are not given.

    The layer is chosen by leave-one-out scores at four depths, and stays once a second skill or a
    near miss relies on it. So if a later FFN skill will need many layers, give the first a low one.
    The rank is the smallest from 8 to 128 that does about as well as the best. Scores are small, so
    cortiq's usual margin of 0.05 would turn every prompt away. The format has one margin, so a
    skill that needs more gets the difference added to its error. A general prompt that a label head
    declines by itself counts for a tenth.

    The search saw the figures that it reports, so only a gate is evidence. A fit makes every active
    skill stale, and writes a new sidecar.
    """
    from cmfjax.data import Columns, read_prompts
    from cmfjax.routing.fitting.entry import add_encoder
    from cmfjax.routing.fitting.fit import FitSettings, Prompts, fit_router
    from cmfjax.routing.fitting.search import Fixed
    from cmfjax.routing.fitting.thresholds import Goal

    def prompts(path: Path) -> Prompts:
        rows = read_prompts(
            path, Columns(prompt_column, required=path == skill_prompts, encoding=encoding)
        )
        return Prompts(rows, sha256_file(path), trained_on=rows)

    settings = FitSettings(
        phi_layer, max_prompts, Fixed(rank, margin, target_fpr), Goal(false_accept_bound)
    )
    own, general = prompts(skill_prompts), prompts(general_prompts)
    if encoder:
        add_encoder(file, encoder)
    with progress_bars() as progress:
        report = fit_router(
            file,
            skill_id,
            own,
            general,
            settings,
            progress=progress,
            near_miss=prompts(near_miss) if near_miss else None,
        )
    say_json(report)


@commands.command()
def genome_verify(f0: Path, f1: Path, as_json: AlwaysJson = False) -> None:
    """Check that the base model is unchanged: F1 is F0 with bytes appended (G1).

    It passes if F1 repeats F0 from byte 128, no tensor moved, and the trunks have one SHA-256.
    """
    from cmfjax.gates import genome_verify

    report = genome_verify(f0, f1)
    say_json(report)
    if not report["pass"]:
        fail(f"base model not shown unchanged (G1 failed): {f1} is not {f0} with bytes appended")


@commands.command()
@runs_a_model
def dump_logits(
    file: ModelFile,
    prompts_jsonl: PromptFile,
    out: Annotated[Path, typer.Option(help="The dump to write.")],
    tokens: Annotated[
        int, typer.Option("--max-tokens", "--tokens", min=0, help="Greedy steps after each prompt.")
    ] = 64,
    route: Annotated[str | None, typer.Option(help="auto, backbone or a skill.")] = None,
    include_quarantine: Quarantined = False,
    rows: Rows = None,
    lookup_mode: LookupMode = None,
    growth: Annotated[str | None, typer.Option(help="Grown experts: active, all or off.")] = None,
    frame: FrameName = None,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    force: ForceFlag = False,
    as_json: AlwaysJson = False,
) -> None:
    """Write every prompt's logits, for logits-compare. The frame is classic by default."""
    from cmfjax.data import Columns
    from cmfjax.gates import dump_logits

    with progress_bars() as progress:
        summary = dump_logits(
            file,
            prompts_jsonl,
            out,
            tokens=tokens,
            route=route,
            include_quarantine=include_quarantine,
            rows=rows,
            lookup_mode=lookup_mode,
            growth=growth,
            frame=frame or "classic",
            columns=Columns(prompt_column, encoding=encoding),
            overwrite=force,
            progress=progress,
            on_decision=lambda index, found: note(f"[{index}] {found.target}: {found.reason}"),
        )
    say_json(summary)


@commands.command()
def logits_compare(
    a: Path,
    b: Path,
    only_indices: Annotated[Path | None, typer.Option(help="A JSON list of records.")] = None,
    as_json: AlwaysJson = False,
) -> None:
    """Check that the base model is unchanged: B's backbone gives A's logits, bit for bit (G2).

    Both dumps must cover the same prompts, of which the backbone takes at least one. Dumps from
    different forward paths are refused. A dump takes 4 bytes for each logit, so `teach` compares
    digests and writes none.
    """
    from cmfjax.gates import logits_compare

    report = logits_compare(a, b, only_indices)
    say_json(report)
    if report["lookup_mode_b"] and not report["b_key_first_known"]:
        note(
            f"warning: {b} has a lookup mode and no key_first_indices, so prompts that a table "
            "took from the backbone were not counted; dump it again"
        )
    if not report["g2_pass"]:
        fail("base model not shown unchanged (G2 failed)")


@commands.command()
@runs_a_model
def route_eval(
    file: ModelFile,
    prompts_jsonl: PromptFile,
    expect: Annotated[str, typer.Option(help="backbone, or the skill that should win.")],
    include_quarantine: Quarantined = False,
    router_only: Annotated[bool, typer.Option("--router-only", help="Skip key_first.")] = False,
    false_accept_bound: Bound = 0.02,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure how many general prompts are diverted, or how many of a skill's reach it (G3).

    The bound is the upper end of the two-sided 95% Clopper-Pearson interval, which allows 3 of 500
    or 11 of 1,000. Recall needs 6 prompts. A run in which no skill could win fails as vacuous.
    Prompts that training saw are refused one by one, which needs the sidecar.

    Recall also puts the examples under 30 manners, and under 30 other tasks as a system prompt and
    as an earlier turn; 0.9 of each must go the right way. For a skill with follow-ups, 0.9 of
    held-out conversations must stay, and at most 0.1, by the upper bound, when they end in a
    general prompt.
    """
    from cmfjax.data import Columns, read_prompts
    from cmfjax.gates import route_eval
    from cmfjax.gates.gate import gate_lanes
    from cmfjax.gates.table import other_backend_warnings

    rows = read_prompts(prompts_jsonl, Columns(prompt_column, encoding=encoding))
    lanes = gate_lanes(file, include_quarantine)
    digest = sha256_file(prompts_jsonl)
    with progress_bars() as progress:
        report = route_eval(
            lanes,
            rows,
            expect,
            prompts_sha256=digest,
            false_accept_bound=false_accept_bound,
            router_only=router_only,
            progress=progress,
        )
    _warn_if_unchecked(report)
    for warning in other_backend_warnings(lanes.file):
        note(f"warning: {warning}")
    if as_json:
        say_json(report)
    else:
        say("\n".join(route_eval_lines(report)))
    gate = report["gate"]
    if expect == "backbone":
        for key, count in list(report["key_first_keys"].items())[:10]:
            note(f"key_first: the key {key!r} took {count} general prompts; see --drop-keys")
    if gate["vacuous"]:
        fail(f"routing (G3) failed: the run is vacuous: {gate['reason']}")
    if not gate.get("n_ok", True):
        fail(f"routing (G3) failed: it needs {gate['min_n']} different prompts, not {report['n']}")
    if not gate["pass"]:
        fail(
            f"routing (G3) failed: {gate['metric']} is {report[gate['metric']]:.4f}; "
            f"the threshold is {gate['threshold']}"
        )


@commands.command()
@runs_a_model
def quality_eval(
    file: ModelFile,
    skill_id: SkillId,
    examples: Annotated[Path, typer.Option(help="Held-out prompts with responses.")],
    metric: Annotated[str, typer.Option(help=METRIC_HELP)] = "auto",
    min_score: MinScore = None,
    frame: FrameName = None,
    train_examples: Annotated[
        Path | None, typer.Option(help="For two baselines: the nearest example, and TF-IDF.")
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="Judge the answers of this OpenAI-compatible URL instead.")
    ] = None,
    endpoint_model: Annotated[str | None, typer.Option(help="[default: its first]")] = None,
    prompt_column: PromptColumn = None,
    response_column: ResponseColumn = None,
    encoding: Encoding = None,
    as_json: AlwaysJson = False,
) -> None:
    """Check that a skill's answers to held-out examples are right, and beat the baselines.

    The metric `auto` is exact match for short answers and labels, equal parsed values for JSON and
    calls, and chrF for free text. A declined message counts as wrong.

    A skill fails if it scores below --min-score, or does not clearly beat the backbone and the
    commonest answer. Unless the answers are a closed set, it must also clearly beat the input
    copied and the nearest example. In a closed set, it fails if the nearest example is clearly
    better, or one label's recall is clearly below 0.5; a label skill also if TF-IDF is clearly
    better. Where the context decides the answer, it must make up half of what ignoring that loses.

    Free text must also beat the skill's answers to other prompts, have a loss a tenth below the
    backbone's, and end without looping in nine answers of ten. Half of its answers must have the
    right values: the numbers, names, addresses and quoted strings that the expected answer takes
    from the prompt or leaves out. A wrong word of another kind, such as MIN for MAX, takes a metric
    of your own.

    "Clearly" means that the 95% interval of the paired difference excludes zero. To beat a
    baseline, a skill must also make up a tenth of its distance from perfect answers, or a twentieth
    for chrF.

    With --endpoint, that server's answers are judged, with no router and no loss. Its key is
    CMFJAX_ENDPOINT_KEY, and the report cannot activate a skill.
    """
    from cmfjax.data import Columns, read_examples
    from cmfjax.gates import quality_eval
    from cmfjax.gates.gate import gate_lanes
    from cmfjax.gates.table import QUALITY

    columns = Columns(prompt_column, response_column, encoding=encoding)
    rows = read_examples(examples, columns)
    known = read_examples(train_examples, columns) if train_examples else []
    with progress_bars() as progress:
        report = quality_eval(
            gate_lanes(file, frame=frame),
            rows,
            skill_id,
            metric=metric,
            min_score=min_score,
            train_rows=known,
            endpoint=endpoint,
            endpoint_model=endpoint_model,
            progress=progress,
        )
    _warn_if_unchecked(report)
    say_json(report)
    if not report["gate"]["pass"]:
        fail(f"the quality gate failed: {QUALITY.describe(report)}")


def _warn_if_unchecked(report: Json) -> None:
    if not report["reuse_checked"] and report["status"] == "measured":
        note("warning: no evidence sidecar, so reuse of training prompts was not checked")


@commands.command()
def skill_gate(
    file: ModelFile,
    skill_id: SkillId,
    status: Annotated[str, typer.Option(help="active, quarantine or retired.")],
    gate: Annotated[
        list[Path] | None, typer.Option(help="A gate's JSON report; repeatable.")
    ] = None,
    allow_unmeasured: Annotated[
        bool, typer.Option("--allow-unmeasured", help="Activate though a gate is missing or stale.")
    ] = False,
    allow_failed: Annotated[
        bool, typer.Option("--allow-failed", help="Activate though a gate failed.")
    ] = False,
    as_json: AlwaysJson = False,
) -> None:
    """Store gate reports and set a skill's status. Overrides go into the lineage.

    `active` needs a passing report of every gate, and G1 and G2 must have used a reference without
    the skill. Stored reports count while their fingerprints hold. Tables need no quality report,
    and grown experts only G1 and G2. Retiring a skill changes the set of classes, so all requests
    go to the backbone until `regate`.
    """
    from cmfjax.gates import GateError, skill_gate

    reports = [read_json_object(path) for path in gate or []]
    digest = hashlib.sha256(b"".join(map(read_bytes, gate))).hexdigest() if gate else None
    try:
        result = skill_gate(
            file,
            skill_id,
            reports,
            status,
            allow_unmeasured=allow_unmeasured,
            allow_failed=allow_failed,
            gate_sha256=digest,
        )
    except GateError as error:
        if as_json:
            say_json({"file": str(file), "skill": skill_id, "pass": False, "reason": str(error)})
        fail(str(error))
    say_json(result)
    if unchecked := result.get("reuse_unchecked"):
        note(f"warning: {', '.join(unchecked)} had no sidecar, so may have used training prompts")
    for name, value in result.get("overrides", {}).items():
        note(f"warning: the gates were loosened by {name} = {value}; the lineage records that")
    if result["calibration_stale"]:
        note("note: the skills changed, so all requests go to the backbone until route-fit")


@commands.command()
@runs_a_model
def regate(
    file: ModelFile,
    rows: Rows = None,
    packed: Packed = False,
    as_json: AlwaysJson = False,
) -> None:
    """Gate each active or stale skill again: G3, and G2 if it ran on another forward path."""
    from cmfjax.gates import regate

    with progress_bars() as progress:
        report = regate(file, progress, rows=rows, packed=packed)
    say_json(report)
    if not report["pass"]:
        fail("a skill failed its gates, and is in quarantine")


@commands.command()
@runs_a_model
def rollback(
    file: ModelFile,
    skill_id: Annotated[str, typer.Option("--id", help="Any version of the skill.")],
    as_json: JsonFlag = False,
) -> None:
    """Undo `teach --replace`: retire a skill's current version and restore the one before.

    If routing has not changed since the swap, the earlier router comes back bit for bit. Otherwise
    it is fitted and gated again, and if that fails the file is unchanged.
    """
    from cmfjax.gates import rollback

    with progress_bars() as progress:
        report = rollback(file, skill_id, progress)
    if as_json:
        say_json(report)
    if not report["pass"]:
        reasons = [
            f"{name}: {s['reason']}" for name, s in report["skills"].items() if "reason" in s
        ]
        fail(f"{file} is unchanged, since with {report['restored']} back, {'; '.join(reasons)}")
    if not as_json:
        router = "fitted and gated again" if report["refitted"] else "as it was before the swap"
        say(f"Restored {report['restored']} and retired {report['retired']}; router {router}.")
