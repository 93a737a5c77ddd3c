"""The gating stage of `teach`: measure the new skill, and gate the earlier ones again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cmfjax.data.conversations import user_turns
from cmfjax.data.rows import distinct, shuffled
from cmfjax.data.variants import SLICES, vary
from cmfjax.engine.scoring import agreement
from cmfjax.files import Json
from cmfjax.gates import route_eval
from cmfjax.gates.checks.scorers import choose_scorer
from cmfjax.gates.gate import Metric, Sample, Trial, gate_lanes
from cmfjax.gates.lifecycle.regate import measure_recalls
from cmfjax.gates.table import QUALITY, RECALL, required
from cmfjax.progress import Progress
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.stats import proportion
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.learning import in_bare_frame, ordinary_prompts
from cmfjax.teach.machine import return_freed_memory
from cmfjax.teach.replies import ReplyCache

AGREEMENT_PROMPTS, SLICE_PROMPTS = 96, 100


def run_gates(
    config: TeachConfig,
    inputs: Inputs,
    reference: Lanes,
    candidate_path: Path,
    regate: Sequence[str],
    metric: Metric | None,
    progress: Progress,
    cache: Path | None,
    replies: ReplyCache,
) -> Json:
    """Every gate, on the candidate as loaded from disk."""
    candidate = gate_lanes(candidate_path, include_quarantine=True, packed=config.packed)
    trial = Trial(
        general=Sample(candidate, inputs.general_gate, inputs.sha256["general_gate"], progress),
        own=Sample(candidate, inputs.gate, inputs.sha256["gate_examples"], progress),
        skill=config.id,
        reference=reference,
        false_accept_bound=config.false_accept_bound,
        identity_tokens=config.identity_tokens,
        metric=metric or _metric_name(config, inputs),
        previous=config.replace,
        conversations=inputs.follow_up_gate,
        allow_worse=config.allow_worse,
        min_score=config.min_score,
        train_rows=inputs.train,
        cache=cache,
    )
    reports = {}
    for gate in required(candidate.file.skill(config.id)):
        reports[gate.name] = gate.measure(trial)
        return_freed_memory()

    evidence = Evidence.of(candidate.file)
    assert evidence is not None
    return {
        "gates": reports,
        "agreement": _agreement(config, inputs, candidate, replies),
        "earlier_skills": {
            name: r.report for name, r in measure_recalls(trial, evidence, regate).items()
        },
        "near_misses": _near_misses(config, inputs, candidate, progress),
        "slices": _slices(config, inputs, candidate, progress),
        "replacement": _against_previous(config, inputs, reference, reports, progress),
    }


def _agreement(
    config: TeachConfig, inputs: Inputs, candidate: Lanes, replies: ReplyCache
) -> Json | None:
    """None for a skill that runs no weights of its own."""
    if (skill := candidate.lane(config.id)) is candidate.lane():
        return None
    backbone = in_bare_frame(candidate.lane(), skill.frame)
    prompts = ordinary_prompts(
        backbone, inputs.general_gate, AGREEMENT_PROMPTS, config.reply_tokens
    )
    return agreement(backbone, skill, prompts, config.reply_tokens, replies.generate)


def _metric_name(config: TeachConfig, inputs: Inputs) -> str:
    """All the examples show their kind better than the few in the gate do."""
    if config.metric != "auto":
        return config.metric
    return choose_scorer("auto", [*inputs.train, *inputs.gate]).name


def _near_misses(
    config: TeachConfig, inputs: Inputs, candidate: Lanes, progress: Progress
) -> Json | None:
    """How many held-out near misses reach the skill. This is measured, and is not a gate."""
    if not inputs.near_miss_gate:
        return None
    report = route_eval(candidate, inputs.near_miss_gate, "backbone", progress=progress)
    # Unlike G3's prompts, near misses are meant to resemble each other, so each one counts.
    rows = zip(inputs.near_miss_gate, report["rows"], strict=True)
    targets = {row.digest: listed["target"] for row, listed in rows}.values()
    return proportion(sum(target == config.id for target in targets), len(targets)) | {
        "diverted": [row for row in report["misrouted"] if row["target"] == config.id],
        **{key: report[key] for key in ("route_counts", "prompt_set", "judged_candidates")},
    }


def _slices(config: TeachConfig, inputs: Inputs, candidate: Lanes, progress: Progress) -> Json:
    """Recall on the same gate prompts, typed in other ways. This is measured, and is not a gate."""
    if not config.router_variants:
        return {}
    # A quarter of the context leaves room for any variant's tokens.
    room = candidate.config.max_positions // 4
    first_turns = (row for row in distinct(inputs.gate) if not user_turns(row.request))
    short = [row for row in first_turns if len(candidate.frame.encode_plain(row.prompt)) < room]
    rows, found = shuffled(short)[:SLICE_PROMPTS], {}
    for name in SLICES if rows else ():
        requests = [replace(r, prompt=vary(r, name, for_fitting=False)).request for r in rows]
        decisions = candidate.decide(requests, progress=progress)
        found[name] = proportion(sum(d.picked == config.id for d in decisions), len(rows))
    return found


def _against_previous(
    config: TeachConfig,
    inputs: Inputs,
    reference: Lanes,
    reports: Json,
    progress: Progress,
) -> Json | None:
    """The gate examples that the replaced version answered better, or that only it was sent."""
    if config.replace is None:
        return None
    missed, quality = reports[RECALL.name]["misrouted"], reports[QUALITY.name]
    before = reference.decide(
        [inputs.gate[row["index"]].request for row in missed], progress=progress
    )
    lost = [row for row, old in zip(missed, before, strict=True) if old.skill == config.replace]
    return {"replaces": config.replace, "worse": quality.pop("worse"), "no_longer_routed": lost}
