"""Shadow many candidate plans over many runs in one jitted call, and rank them.

These use the pure scheduler instead, and `pure_runs` counts them: plans with over 32 nodes or
edges, an ask, a model or a condition on a reduced key; and runs with fan-out, a model, a subgraph's
ask, over 128 attempts at a node, spend beyond 32 bits, a storage budget, a pause under a wall
budget, no checkpoints, or a cancellation under their own plan.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from cmfjax._io.files import Json
from cmfjax.errors import InputError
from cmfjax.replay.drivers.rehearsal import OUT_OF_SUPPORT, VERDICTS, Candidate, rehearse, summarise
from cmfjax.replay.journals.runs import Recording
from cmfjax.replay.plans.plan import Plan, PlanError
from cmfjax.replay.state import SPENDING
from cmfjax.replay.sweep.encoding import Encoder, plan_obstacle, run_obstacle
from cmfjax.replay.sweep.kernel import COMPLETED, OUTCOMES, UNSUPPORTED, score_all

__all__ = ["OUTCOMES", "VERDICTS", "Sweep", "sweep"]


@dataclass(frozen=True)
class Sweep:
    """Arrays are `[candidates, runs]`, in the order given."""

    names: tuple[str, ...]
    run_ids: tuple[str, ...]
    outcome: np.ndarray
    """Indexes `OUTCOMES`."""
    verdict: np.ndarray
    """Indexes `VERDICTS`."""
    supersteps: np.ndarray
    effects_replayed: np.ndarray
    spent: np.ndarray
    """A last axis holds input tokens, output tokens and millionths of a dollar."""
    pure: tuple[Mapping[str, int], ...]
    """By candidate: how many runs needed the pure scheduler, for each reason."""

    def ranking(self) -> list[Json]:
        """Best first: by better minus worse, then fewest out of support, then cheapest."""
        rows = []
        for index, name in enumerate(self.names):
            counts = np.bincount(self.verdict[index], minlength=len(VERDICTS)).tolist()
            totals = {"runs": len(self.run_ids), **dict(zip(VERDICTS, counts, strict=True))}
            spent = self.spent[index].sum(0).tolist()
            rows.append(
                {"candidate": name, **totals, **summarise(totals)}
                | {
                    "candidate_completed": int((self.outcome[index] == COMPLETED).sum()),
                    "candidate_spent": dict(zip(SPENDING, spent, strict=True)),
                    "effects_replayed": int(self.effects_replayed[index].sum()),
                    "array_runs": len(self.run_ids) - sum(self.pure[index].values()),
                    "pure_runs": dict(self.pure[index]),
                }
            )
        return sorted(rows, key=_rank)


def _rank(row: Json) -> tuple[int, ...]:
    spent = row["candidate_spent"]
    cost = spent["usd_micros"], spent["input_tokens"] + spent["output_tokens"]
    return row["worse"] - row["better"], row[OUT_OF_SUPPORT], *cost, row["effects_replayed"]


def sweep(recording: Recording, plans: Mapping[str, Plan]) -> Sweep:
    """The scores that `shadow` gives, for every pair of a plan and a run."""
    if not plans or not recording.runs:
        raise InputError("a sweep needs at least one plan and one run")
    runs, candidates = recording.runs, [_pin(recording, *named) for named in plans.items()]
    plan_obstacles, run_obstacles = [*map(plan_obstacle, candidates)], [*map(run_obstacle, runs)]
    rows = [index for index, obstacle in enumerate(plan_obstacles) if not obstacle]
    columns = [index for index, obstacle in enumerate(run_obstacles) if not obstacle]

    scores = np.zeros((len(candidates), len(runs), 3 + len(SPENDING)), np.int64)
    if rows and columns:
        encoder = Encoder([candidates[index] for index in rows])
        found = score_all(encoder.plans(), encoder.runs([runs[index] for index in columns]))
        scores[np.ix_(rows, columns)] = np.dstack(jax.device_get(found))

    unusual = [i for i, run in enumerate(runs) if run_obstacles[i] or run.first_canceled]
    pure: list[Counter[str]] = [Counter() for _ in candidates]
    for index, candidate in enumerate(candidates):
        for column in range(len(runs)) if plan_obstacles[index] else unusual:
            reason = plan_obstacles[index] or run_obstacles[column]
            if reason or candidate.is_plan_of(runs[column]):
                pure[index][reason or "a cancel under the run's own plan"] += 1
                row = rehearse(runs[column], candidate)
                counts = row["supersteps"], row["effects_replayed"]
                outcome_code = OUTCOMES.index(row["candidate_outcome"])
                scores[index, column] = outcome_code, *counts, *row["candidate_spent"].values()

    outcome = scores[..., 0]
    unscored = (outcome == UNSUPPORTED) | np.array([not run.checkpoints for run in runs])
    now, before = outcome == COMPLETED, np.array([run.status == "completed" for run in runs])
    codes = [VERDICTS.index(name) for name in (OUT_OF_SUPPORT, "better", "worse")]
    verdict = np.select([unscored, now & ~before, ~now & before], codes, VERDICTS.index("same"))
    ids, counted = tuple(run.run_id for run in runs), (scores[..., 1], scores[..., 2])
    return Sweep(tuple(plans), ids, outcome, verdict, *counted, scores[..., 3:], tuple(pure))


def _pin(recording: Recording, name: str, plan: Plan) -> Candidate:
    try:
        return Candidate.pinned(plan, recording.catalog)
    except PlanError as error:
        raise PlanError(f"{name}: {error.why}", error.code) from None
