"""The `replay` commands."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cmfjax._io.files import read_json, refuse_existing, write_json
from cmfjax.cli.options import ForceFlag, JsonFlag
from cmfjax.cli.output import fail, note, progress_bars, say, say_json
from cmfjax.cli.runtime import configure_jax
from cmfjax.errors import InputError

if TYPE_CHECKING:
    from cmfjax.replay import Plan, Recording

commands = typer.Typer()
_replay = typer.Typer(no_args_is_help=True)
commands.add_typer(
    _replay, name="replay", help="Check journaled runs, and rehearse them under other plans."
)

Runs = Annotated[Path, typer.Argument(help="A journal, or a JSON file of runs.")]
Last = Annotated[int | None, typer.Option(help="Only the newest N runs of the plan.")]
OfPlan = Annotated[
    str | None, typer.Option(help="The runs of the plan with this hash. Default: the newest run's.")
]


@_replay.command()
def verify(
    runs: Runs, last: Last = None, of_plan: OfPlan = None, as_json: JsonFlag = False
) -> None:
    """Replay every run from its journal, and compare each checkpoint.

    It shows that a journal agrees with itself, and is no signature. It does not compare a
    checkpoint's decisions, or see a result that a later write of the same superstep hides. A run
    that was killed verifies once it is resumed.
    """
    from cmfjax import replay

    recording = replay.load(runs)
    if last is not None or of_plan or not recording.runs:
        recording = recording.newest(last, of_plan)
    results = [replay.verify(run) for run in recording.runs]
    failures = sum(not result.verified for result in results)
    if as_json:
        say_json({"verified": not failures, "runs": [result.to_json() for result in results]})
    for result in () if as_json else results:
        if found := result.mismatch:
            say(f"FAIL  {result.run_id}: superstep {found.superstep}: {found.message}")
        elif result.state:
            say(f"pass  {result.run_id}: {len(result.matched)} checkpoints, {result.state.status}")
    if failures:
        fail(f"{failures} of {len(results)} runs did not verify")


@_replay.command()
def shadow(
    runs: Runs,
    plan: Annotated[Path, typer.Option(help="The candidate: a JSON file, or a stored hash.")],
    last: Last = None,
    of_plan: OfPlan = None,
    as_json: JsonFlag = False,
) -> None:
    """Rehearse runs under a candidate plan, executing nothing.

    Exits 1 if any ends worse, or if none could be scored.

    Each effect is answered by node and attempt, whatever its input would have been. A run is better
    if it now completes and did not, and worse for the reverse. It is out of support, with no score,
    if the plan needs a result that was never recorded.
    """
    from cmfjax import replay

    recording = replay.load(runs).newest(last, of_plan)
    report = replay.shadow(recording, str(plan) if _is_hash(plan) else _read_plan(plan, recording))
    totals = report["totals"]
    if as_json:
        say_json(report)
    else:
        names = ("run_id", "verdict", "incumbent_outcome", "candidate_outcome")
        rows = [
            [*(row[name] for name in names), _remark(row), row["effects_replayed"]]
            for row in report["runs"]
        ]
        _say_table(["run", "verdict", "was", "would be", "note", "effects"], rows)
        say("\n{same} same, {better} better, {worse} worse, ".format(**totals), end="")
        say(f"{totals['out_of_support']} out of support")
        for side in ("incumbent", "candidate"):
            say("{} spent {} tokens and ${}".format(side, *_spend(totals[f"{side}_spent"])))
    if totals["worse"]:
        fail(f"{totals['worse']} of {totals['runs']} runs end worse under {plan}")
    if not report["no_worse"]:
        fail(f"no run could be scored: all {totals['runs']} are out of support under {plan}")


@_replay.command()
def sweep(
    runs: Runs,
    plans: Annotated[list[Path], typer.Argument(help="Candidates: JSON files, or stored hashes.")],
    last: Last = None,
    of_plan: OfPlan = None,
    as_json: JsonFlag = False,
) -> None:
    """Shadow many candidate plans at once, and rank them."""
    configure_jax()
    from cmfjax import replay
    from cmfjax.replay.sweep import VERDICTS, sweep

    recording = replay.load(runs).newest(last, of_plan)
    ranking = sweep(recording, {str(path): _read_plan(path, recording) for path in plans}).ranking()
    if as_json:
        say_json({"candidates": ranking})
        return
    rows = [
        [
            row["candidate"],
            *(row[name] for name in VERDICTS),
            *_spend(row["candidate_spent"]),
            "; ".join(f"{count} for {why}" for why, count in row["pure_runs"].items()) or "none",
        ]
        for row in ranking
    ]
    _say_table(["plan", *VERDICTS, "tokens", "dollars", "runs on the pure scheduler"], rows)


@_replay.command("import")
def import_(
    store: Annotated[Path, typer.Argument(help="An areev store.")],
    out: Annotated[Path, typer.Option(help="The JSON file of runs to write.")],
    last: Annotated[int, typer.Option(help="How many of the plan's newest runs.")] = 20,
    of_plan: OfPlan = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    namespace: Annotated[str | None, typer.Option(help="Only runs of this namespace.")] = None,
) -> None:
    """Copy the newest runs of a plan out of an areev store. Needs cmfjax[areev]."""
    from cmfjax.replay.journals.areev_store import import_runs

    if out.exists() and store.exists() and out.samefile(store):
        raise InputError(f"{out} is the store itself; choose another --out")
    refuse_existing(out, force)
    with progress_bars() as progress:
        body = import_runs(store, of_plan, last, progress, namespace=namespace)
    write_json(out, body)
    run_ids = [run["run_id"] for run in body["runs"]]
    (note if as_json else say)(f"Wrote {len(run_ids)} runs of plan {body['plan_hash']} to {out}")
    if as_json:
        say_json({"out": str(out), "plan_hash": body["plan_hash"], "runs": run_ids})


@_replay.command()
def training(
    work: Annotated[Path, typer.Argument(help="The folder that `teach --keep-work` left.")],
    from_step: Annotated[int, typer.Option(help="Start from the checkpoint at this step.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Train again, and name the first step whose state differs from the recorded one."""
    configure_jax()
    from cmfjax.teach import replay_training

    with progress_bars() as progress:
        verdict = replay_training(work, from_step, progress)
    if as_json:
        say_json(vars(verdict) | {"leaf": verdict.leaf})
    if verdict.status != "verified":
        fail(str(verdict))
    (note if as_json else say)(str(verdict))


def _is_hash(path: Path) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", str(path))) and not path.exists()


def _read_plan(path: Path, recording: "Recording") -> "Plan":
    from cmfjax.replay import Plan, PlanError

    if _is_hash(path):
        return recording.catalog.plan_at(str(path))
    try:
        plan = Plan.from_json(read_json(path))
        recording.catalog.pin(plan)
    except PlanError as error:
        raise PlanError(f"{path}: {error.why}", error.code) from None
    return plan


def _remark(row: dict[str, Any]) -> str:
    remarks = [f"no record of {key}" for key in row["out_of_support"]] or [row.get("note", "")]
    if "identity" in row:
        remarks.append("consistent" if row["identity"]["consistent"] else "NOT consistent")
    return "; ".join(filter(None, remarks))


def _spend(spent: dict[str, int]) -> tuple[int, str]:
    return spent["input_tokens"] + spent["output_tokens"], f"{spent['usd_micros'] / 1e6:.6f}"


def _say_table(header: list[str], rows: list[list[Any]]) -> None:
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip())
