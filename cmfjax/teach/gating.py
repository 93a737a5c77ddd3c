"""The gating stage of `teach`: measure the new skill, and gate the earlier ones again."""

from collections.abc import Sequence
from pathlib import Path

from cmfjax.files import Json
from cmfjax.gates import genome_verify, quality_eval, route_eval
from cmfjax.gates.identity import check_identity
from cmfjax.gates.quality import Metric
from cmfjax.gates.regate import measure_recalls
from cmfjax.gates.route_eval import measure_routing
from cmfjax.model.scoring import agreement
from cmfjax.progress import Progress
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.stats import proportion
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.learning import ordinary_prompts

_SINGLE_PATH_PROMPTS, AGREEMENT_PROMPTS = 8, 96


def run_gates(
    config: TeachConfig,
    inputs: Inputs,
    reference: Lanes,
    candidate_path: Path,
    regate: Sequence[str],
    metric: Metric | None,
    progress: Progress,
) -> Json:
    """Every gate, on the candidate as loaded from disk."""
    candidate = Lanes(candidate_path, include_quarantine=True, packed=config.packed)
    false_accepts, decisions = measure_routing(
        candidate,
        inputs.general_gate,
        "backbone",
        inputs.sha256["general_gate"],
        config.false_accept_bound,
        progress,
    )
    recall = route_eval(
        candidate,
        inputs.gate,
        config.id,
        prompts_sha256=inputs.sha256["gate_examples"],
        progress=progress,
    )
    prompts, tokens = [row.request for row in inputs.general_gate], config.identity_tokens
    g2 = check_identity(reference, candidate, prompts, decisions, tokens, "batched", progress)
    sample = [i for i, decision in enumerate(decisions) if decision.skill is None][
        :_SINGLE_PATH_PROMPTS
    ]
    g2["single"] = check_identity(
        reference,
        candidate,
        [prompts[i] for i in sample],
        [decisions[i] for i in sample],
        tokens,
        "single",
        progress,
    )
    g2["g2_pass"] &= g2["single"]["g2_pass"]
    quality = quality_eval(
        candidate,
        inputs.gate,
        config.id,
        metric=metric or config.metric,
        previous=config.replace,
        progress=progress,
    )
    if quality["metric"] == "exact_match":
        reached = {row["line"] for row in recall["rows"] if row["ok"]}
        answers = (
            (row["after" if row["line"] in reached else "before"], row["expected"])
            for row in quality["rows"]
        )
        quality["routed_exact_match"] = sum(a == wanted for a, wanted in answers) / quality["n"]

    backbone, evidence = candidate.lane(), Evidence.of(candidate.file)
    assert evidence is not None
    held_out = ordinary_prompts(
        backbone, inputs.general_gate, AGREEMENT_PROMPTS, config.reply_tokens
    )
    return {
        "gates": {
            "g1": genome_verify(reference.file.path, candidate_path),
            "g2": g2,
            "g3_false_accepts": false_accepts,
            "g3_recall": recall,
            "quality": quality,
        },
        "agreement": agreement(backbone, candidate.lane(config.id), held_out, config.reply_tokens),
        "earlier_skills": measure_recalls(candidate, evidence, regate, progress),
        "near_misses": _near_misses(config, inputs, candidate, progress),
        "replacement": _against_previous(config, inputs, reference, recall, quality, progress),
    }


def _near_misses(
    config: TeachConfig, inputs: Inputs, candidate: Lanes, progress: Progress
) -> Json | None:
    """How many held-out near misses reach the skill. This is measured, and is not a gate."""
    if not inputs.near_miss_gate:
        return None
    report = route_eval(candidate, inputs.near_miss_gate, "backbone", progress=progress)
    return proportion(report["route_counts"].get(config.id, 0), report["n"]) | {
        "diverted": [row for row in report["misrouted"] if row["target"] == config.id],
        **{key: report[key] for key in ("route_counts", "prompt_set", "judged_candidates")},
    }


def _against_previous(
    config: TeachConfig,
    inputs: Inputs,
    reference: Lanes,
    recall: Json,
    quality: Json,
    progress: Progress,
) -> Json | None:
    """The gate examples that the replaced version answered better, or that only it was sent."""
    if config.replace is None:
        return None
    missed = recall["misrouted"]
    before = reference.decide(
        [inputs.gate[row["index"]].request for row in missed], progress=progress
    )
    lost = [row for row, old in zip(missed, before, strict=True) if old.skill == config.replace]
    return {"replaces": config.replace, "worse": quality.pop("worse"), "no_longer_routed": lost}
