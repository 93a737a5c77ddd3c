"""The gating stage of `teach`: measure the new skill, and gate the earlier ones again."""

from dataclasses import replace

from cmfjax._io.files import Json
from cmfjax._io.progress import Progress
from cmfjax._numeric.stats import proportion
from cmfjax.cmf.kinds import LABELS, kind_of
from cmfjax.cmf.status import Status
from cmfjax.data.conversations import user_turns
from cmfjax.data.rows import distinct, shuffled
from cmfjax.data.variants import SLICES, vary
from cmfjax.engine.scoring import agreement
from cmfjax.gates import route_eval
from cmfjax.gates.checks.scorers import choose_scorer
from cmfjax.gates.gate import Metric, Sample, Trial, gate_lanes
from cmfjax.gates.lifecycle.regate import measure_recalls
from cmfjax.gates.table import QUALITY, RECALL, required
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import Evidence
from cmfjax.teach.examples import in_bare_frame, ordinary_prompts
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.preflight.costs import AGREEMENT_PROMPTS
from cmfjax.teach.preflight.machine import return_freed_memory
from cmfjax.teach.settings import GateSettings
from cmfjax.teach.workshop import Workshop

SLICE_PROMPTS = 100


def run_gates(shop: Workshop, settings: GateSettings, metric: Metric | None) -> Json:
    """Every gate, on the candidate as loaded from disk."""
    shop.release_learner()  # its weights make room for the gates'
    return_freed_memory()
    run, inputs, reference, progress = shop.run, shop.inputs, shop.reference, shop.progress
    regate = [
        skill["id"]
        for skill in scored_classes(reference.file.header)
        if Status.ACTIVE.holds(skill) and skill["id"] != run.replace
    ]
    candidate = gate_lanes(shop.candidate, include_quarantine=True, packed=run.packed)
    is_labels = kind_of(candidate.file.skill(run.id)) is LABELS
    trial = Trial(
        general=Sample(candidate, inputs.general_gate, inputs.sha256["general_gate"], progress),
        own=Sample(candidate, inputs.gate, inputs.sha256["gate_examples"], progress),
        skill=run.id,
        reference=reference,
        false_accept_bound=shop.router.false_accept_bound,
        identity_tokens=settings.identity_tokens,
        metric=metric or (settings.metric if is_labels else _metric_name(settings.metric, inputs)),
        previous=run.replace,
        conversations=inputs.follow_up_gate,
        grown=inputs.grown,
        allow_worse=settings.allow_worse,
        min_score=settings.min_score,
        train_rows=inputs.taught,
        cache=shop.cache,
    )
    reports = {}
    for gate in required(candidate.file.skill(run.id)):
        reports[gate.name] = gate.measure(trial)
        return_freed_memory()

    evidence = Evidence.of(candidate.file)
    assert evidence is not None
    return {
        "gates": reports,
        "agreement": _agreement(shop, candidate),
        "earlier_skills": {
            name: r.report for name, r in measure_recalls(trial, evidence, regate).items()
        },
        "near_misses": _near_misses(run.id, inputs, candidate, progress),
        "slices": _slices(run.id, inputs, candidate, progress)
        if shop.router.router_variants
        else {},
        "replacement": _against_previous(shop, reports),
    }


def _agreement(shop: Workshop, candidate: Lanes) -> Json | None:
    """None for a skill that runs no weights of its own."""
    if kind_of(candidate.file.skill(shop.run.id)).overlay is None:
        return None
    skill = candidate.lane(shop.run.id)
    backbone = in_bare_frame(candidate.lane(), skill.frame)
    length = shop.run.reply_tokens
    prompts = ordinary_prompts(backbone, shop.inputs.general_gate, AGREEMENT_PROMPTS, length)
    return agreement(backbone, skill, prompts, length, shop.replies.generate)


def _metric_name(asked: str, inputs: Inputs) -> str:
    """All the examples show their kind better than the few in the gate do."""
    if asked != "auto":
        return asked
    return choose_scorer("auto", [*inputs.train, *inputs.gate]).name


def _near_misses(skill: str, inputs: Inputs, candidate: Lanes, progress: Progress) -> Json | None:
    """How many held-out near misses reach the skill. This is measured, and is not a gate."""
    if not inputs.near_miss_gate:
        return None
    report = route_eval(candidate, inputs.near_miss_gate, "backbone", progress=progress)
    # Unlike G3's prompts, near misses are meant to resemble each other, so each one counts.
    rows = zip(inputs.near_miss_gate, report["rows"], strict=True)
    targets = {row.digest: listed["target"] for row, listed in rows}.values()
    return proportion(sum(target == skill for target in targets), len(targets)) | {
        "diverted": [row for row in report["misrouted"] if row["target"] == skill],
        **{key: report[key] for key in ("route_counts", "prompt_set", "judged_candidates")},
    }


def _slices(skill: str, inputs: Inputs, candidate: Lanes, progress: Progress) -> Json:
    """Recall on the same gate prompts, typed in other ways. This is measured, and is not a gate."""
    # A quarter of the context leaves room for any variant's tokens.
    room = candidate.config.max_positions // 4
    first_turns = (row for row in distinct(inputs.gate) if not user_turns(row.request))
    short = [row for row in first_turns if len(candidate.frame.encode_plain(row.prompt)) < room]
    rows, found = shuffled(short)[:SLICE_PROMPTS], {}
    for name in SLICES if rows else ():
        requests = [replace(r, prompt=vary(r, name, for_fitting=False)).request for r in rows]
        decisions = candidate.decide(requests, progress=progress)
        found[name] = proportion(sum(d.picked == skill for d in decisions), len(rows))
    return found


def _against_previous(shop: Workshop, reports: Json) -> Json | None:
    """The gate examples that the replaced version answered better, or that only it was sent."""
    if (replaced := shop.run.replace) is None:
        return None
    missed, quality = reports[RECALL.name]["misrouted"], reports[QUALITY.name]
    before = shop.reference.decide(
        [shop.inputs.gate[row["index"]].request for row in missed], progress=shop.progress
    )
    lost = [row for row, old in zip(missed, before, strict=True) if old.skill == replaced]
    return {"replaces": replaced, "worse": quality.pop("worse"), "no_longer_routed": lost}
