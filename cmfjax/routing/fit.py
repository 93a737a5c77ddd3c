"""`route-fit`: fit the router for one skill, refit the other classes, and commit the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from cmfjax import cmf
from cmfjax.cmf.genome import add_event
from cmfjax.cmf.hashing import hex64
from cmfjax.cmf.jsontext import short_float32
from cmfjax.data import Row
from cmfjax.data.rows import distinct
from cmfjax.errors import InputError
from cmfjax.files import Json, StrPath
from cmfjax.model import Model, load
from cmfjax.progress import Progress, silent
from cmfjax.routing.decision import Outcome
from cmfjax.routing.descriptors import BACKBONE_CLASS, scored_classes, skills_hash
from cmfjax.routing.evidence import ClassEvidence, Evidence, recorded_digest
from cmfjax.routing.phi import compute_phi, phi_spec
from cmfjax.routing.search import Fit, Fixed, search
from cmfjax.routing.thresholds import Goal
from cmfjax.stats import upper95

MIN_PROMPTS = 5
_LAYER_DEPTHS = (0.5, 0.67, 0.83, 1.0)


@dataclass(frozen=True)
class Prompts:
    """One class's prompts, and what else its evidence should keep."""

    fit: Sequence[Row]
    file_sha256: str | None = None
    trained_on: Sequence[Row] = ()
    gate: Sequence[Row] = ()


@dataclass(frozen=True)
class FitSettings:
    phi_layer: int | None = None
    max_prompts: int = 4000
    """For each class; 0 for no limit."""
    fixed: Fixed = field(default_factory=Fixed)
    goal: Goal = field(default_factory=Goal)


def fit_router(
    path: StrPath,
    skill_id: str,
    skill: Prompts,
    general: Prompts,
    settings: FitSettings,
    backbone: Model | None = None,
    progress: Progress = silent,
) -> Json:
    """Fit and append a router. Every active skill becomes `stale_regate` until gated again."""
    file = cmf.open(path)
    record = file.skill(skill_id)
    if record.get("kind") in (None, "expert_append") or record.get("status") == "retired":
        raise InputError(f"skill {skill_id!r} is retired, or of a kind that the router never picks")
    if skill.file_sha256 and skill.file_sha256 == general.file_sha256:
        raise InputError("the skill's prompts and the general prompts are the same file")
    others = [other["id"] for other in scored_classes(file.header) if other["id"] != skill_id]
    earlier = evidence_for_refit(file, others)
    layers = _candidate_layers(file, record, settings.phi_layer, keep_current=bool(others))
    given = {BACKBONE_CLASS: general, skill_id: skill}
    # With other skills present, the general prompts that they were fitted against stay in.
    carried = [BACKBONE_CLASS, *others] if others else []
    rows = {name: _choose(name, given[name].fit, settings.max_prompts) for name in given}
    if others:
        known = set(earlier.classes[BACKBONE_CLASS].phi_digests)
        rows[BACKBONE_CLASS] = [row for row in rows[BACKBONE_CLASS] if row.digest not in known]

    backbone = backbone or load(file)
    spec = file.header["router"]["phi"] if others else phi_spec(backbone.frame, 0)
    names = [BACKBONE_CLASS, *sorted([*others, skill_id])]
    samples: dict[int, list[np.ndarray]] = {layer: [] for layer in layers}
    for name in names:
        texts = [row.prompt for row in rows.get(name, [])]
        for layer, phi in compute_phi(
            backbone, texts, layers, spec.get("prefix_ids", []), progress
        ).items():
            if not np.isfinite(phi).all():
                raise InputError(f"{path}: the hidden state after layer {layer} is not finite")
            samples[layer].append(
                np.concatenate([phi, earlier.classes[name].phi]) if name in carried else phi
            )
    fit = search(samples, settings.goal, settings.fixed, progress)

    classes = dict(earlier.classes)
    for name, prompts in given.items():
        old = classes.get(name) or ClassEvidence(np.empty(0), [])
        classes[name] = ClassEvidence(
            samples[fit.layer][names.index(name)],
            [row.digest for row in rows[name]] + (old.phi_digests if name in carried else []),
            sorted(
                {*old.used_digests, *old.phi_digests, *(row.digest for row in prompts.trained_on)}
            ),
            list(prompts.gate) or old.gate_rows,
        )
    measured = _measured(fit, names) | {
        "general_sha256": general.file_sha256,
        "in_sha256": skill.file_sha256,
        "fitted_skill": skill_id,
        "n_skill_prompts": len(rows[skill_id]),
        "n_general_prompts": len(samples[fit.layer][0]),
        "false_accept_bound": settings.goal.false_accept_bound,
    }
    reference = Evidence(classes).save_beside(file.path)
    staled = _commit(file, fit, names, spec, measured, reference)
    return {
        "file": str(path),
        "skill": skill_id,
        "measured": measured,
        "stale_regate": staled,
        "evidence": reference,
        "misrouted": _misrouted(fit, names, rows),
    }


def refit_router(path: StrPath, progress: Progress = silent) -> None:
    """Fit the router again for the skills that remain, from the φ in the evidence alone."""
    file = cmf.open(path)
    names = [BACKBONE_CLASS, *(skill["id"] for skill in scored_classes(file.header))]
    evidence, router = evidence_for_refit(file, names), file.header["router"]
    bound = false_accept_bound(file.header)
    goal = Goal(bound, len(evidence.classes[BACKBONE_CLASS].gate_rows) or Goal.general_prompts)
    fit = search(
        {router["phi"]["layer"]: [evidence.classes[n].phi for n in names]}, goal, Fixed(), progress
    )
    measured = (router.get("measured") or {}) | _measured(fit, names) | {"fitted_skill": None}
    _commit(file, fit, names, router["phi"], measured, evidence.save_beside(file.path))


def false_accept_bound(header: Json) -> float:
    """The bound that the file's router was fitted for."""
    measured = header["router"].get("measured")
    return float(
        (measured if isinstance(measured, dict) else {}).get(
            "false_accept_bound", Goal.false_accept_bound
        )
    )


def evidence_for_refit(file: cmf.CmfFile, skills: Sequence[str]) -> Evidence:
    """The file's evidence, which must cover `skills`, since all classes are trained together."""
    evidence = Evidence.of(file) or Evidence({})
    for name in skills:
        if name not in evidence.classes:
            digest = recorded_digest(file.header)
            remedy = (
                f"put *.{digest[:8]}.evidence.npz beside it"
                if digest
                else "retire that skill first"
            )
            raise InputError(
                f"{file.path}: refitting needs the evidence of skill {name!r}; {remedy}"
            )
    return evidence


def _choose(name: str, rows: Sequence[Row], limit: int) -> list[Row]:
    unique = distinct(rows)
    if len(unique) < MIN_PROMPTS or 0 < limit < MIN_PROMPTS:
        what = "general prompts" if name == BACKBONE_CLASS else f"prompts for {name!r}"
        raise InputError(f"the router needs at least {MIN_PROMPTS} different {what}")
    # By digest, so that a file sorted by topic is sampled evenly.
    return sorted(unique, key=lambda row: row.digest[::-1])[: limit or None]


def _candidate_layers(
    file: cmf.CmfFile, record: Json, asked: int | None, keep_current: bool
) -> list[int]:
    records = [record, *(skill for skill in file.skills.values() if skill.get("selection"))]
    touched = [layer for skill in records for layer in skill.get("layers", [])]
    depth = file.header["arch"]["num_layers"]
    # Without a skill's layers to stay under, room is left for the skills that come later.
    limit = min(touched, default=max(depth - -(-depth // 5), 1))
    if keep_current:
        current = file.header["router"]["phi"]["layer"]
        if asked not in (None, current):
            raise InputError(
                f"other skills are routed at layer {current}, so --phi-layer cannot change"
            )
        asked = current
    if limit == 0 or (asked is not None and not 0 <= asked < min(touched, default=depth)):
        raise InputError(
            f"φ must be taken below layer {min(touched, default=depth)}, where skills begin"
        )
    if asked is not None:
        return [asked]
    return sorted({max(round(share * limit) - 1, 0) for share in _LAYER_DEPTHS})


def _measured(fit: Fit, names: Sequence[str]) -> Json:
    target, general = np.asarray(fit.held_out.target), fit.labels == 0
    hit, accepts = target == fit.labels, int((target[general] > 0).sum())
    novel = np.asarray(fit.held_out.outcome)[~general] == Outcome.NOVEL
    return {
        "set": "calibration",
        "n_in": int((~general).sum()),
        "n_general": int(general.sum()),
        "in_scope_recall": float(hit[~general].mean()),
        "false_accept": accepts / int(general.sum()),
        "false_accept_upper95": upper95(accepts, int(general.sum())),
        "temperature": short_float32(fit.temperature),
        "novelty_theta": short_float32(fit.novelty_theta),
        "target_fpr": short_float32(novel.mean()),
        "margin": short_float32(fit.margin),
        "per_skill": {
            name: {
                "n": int((fit.labels == row).sum()),
                "recall": float(hit[fit.labels == row].mean()),
            }
            for row, name in enumerate(names)
            if row
        },
        "phi_layer": fit.layer,
        "rank": max(len(descriptor.basis) for descriptor in fit.descriptors),
        "pull": fit.pull,
        "fitter": "cmfjax: trained descriptors, cross-validated",
        "phi_backend": jax.default_backend(),
    }


def _misrouted(fit: Fit, names: Sequence[str], rows: dict[str, list[Row]]) -> list[Json]:
    errors, listed = np.asarray(fit.held_out.errors), []
    for name, members in rows.items():
        label = names.index(name)
        for sample, row in zip(np.flatnonzero(fit.labels == label), members, strict=False):
            if (target := int(fit.held_out.target[sample])) != label:
                listed.append(
                    {
                        "file": row.file,
                        "line": row.line,
                        "prompt": row.prompt,
                        "expect": name.lstrip("@"),
                        "target": names[target].lstrip("@"),
                        "score": float(errors[sample, 0] - errors[sample, 1:].min()),
                    }
                )
    return listed


def _commit(
    file: cmf.CmfFile, fit: Fit, names: Sequence[str], spec: Json, measured: Json, evidence: Json
) -> list[str]:
    stored = {name: d.to_json(fit.layer) for name, d in zip(names, fit.descriptors, strict=True)}
    staled = []

    def edit(header: Json) -> None:
        if header != file.header:
            raise InputError(f"{file.path} changed while the router was fitted; run this again")
        for skill in header["skills"]:
            if skill["id"] in stored:
                skill["selection"] = stored[skill["id"]]
            elif skill.get("status") == "retired" and fit.layer != (
                skill.get("selection") or {}
            ).get("phi_layer"):
                skill.pop("selection", None)
            if skill.get("kind"):
                origin = skill.get("origin")
                kept = origin if isinstance(origin, dict) else {"earlier": origin}
                skill["origin"] = kept | {"evidence": evidence}
            if skill.get("status") == "active":
                skill["status"] = "stale_regate"
                staled.append(skill["id"])
        header["router"] = {
            "version": 2,
            "policy": "backbone_gated",
            "granularity": "request",
            "phi": spec | {"layer": fit.layer},
            "base": stored[BACKBONE_CLASS],
            "margin": measured["margin"],
        }
        measured["skills_hash"] = hex64(skills_hash(header))
        header["router"] |= {"skills_hash": measured["skills_hash"], "measured": measured}
        calibration = {key: measured[key] for key in ("temperature", "novelty_theta", "target_fpr")}
        header["routing"] = calibration | {"samples": len(fit.labels)}
        detail = {key: measured[key] for key in ("fitted_skill", "skills_hash", "phi_layer")}
        add_event(header, "router_fitted", detail | {"stale_regate": staled})

    cmf.update_header(file.path, edit)
    return staled
