"""`route-fit`: fit the router for one skill, refit the other classes, and commit the result."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress

import jax
import numpy as np

from cmfjax import cmf
from cmfjax.cmf.genome import add_event
from cmfjax.cmf.hashing import hex64
from cmfjax.cmf.jsontext import short_float32
from cmfjax.cmf.kinds import kind_of
from cmfjax.cmf.status import Status, make_stale
from cmfjax.data import Row
from cmfjax.data.rows import distinct, shuffled
from cmfjax.errors import InputError
from cmfjax.files import Json, StrPath
from cmfjax.model import Model
from cmfjax.model.chat.frames import Frames
from cmfjax.model.loading import Loader
from cmfjax.model.settings import Settings
from cmfjax.progress import Progress, silent
from cmfjax.routing.decision import Outcome
from cmfjax.routing.descriptors import BACKBONE_CLASS, scored_classes, skills_hash
from cmfjax.routing.evidence import ClassEvidence, Evidence, near_miss_class, recorded_digest
from cmfjax.routing.fitting.search import Fit, Fixed, search
from cmfjax.routing.fitting.thresholds import NEAR_MISS, Goal
from cmfjax.routing.phi import compute_phi, phi_spec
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
    near_miss: Prompts | None = None,
    leave_out: Collection[str] = (),
    read_phi: Callable[..., dict[int, np.ndarray]] = compute_phi,
) -> Json:
    """Fit and append a router. Every active skill becomes `stale_regate` until gated again.

    `near_miss` holds prompts close to the skill's topic that it should leave alone. They stay in
    every later fit that includes the skill. Skills in `leave_out` lose their descriptors but keep
    their evidence, so that `refit_router` can bring them back.
    """
    file = cmf.open(path)
    record = file.skill(skill_id)
    if not (record.get("kind") and kind_of(record).routed) or Status.RETIRED.holds(record):
        raise InputError(f"skill {skill_id!r} is retired, or of a kind that the router never picks")
    if skill.file_sha256 and skill.file_sha256 == general.file_sha256:
        raise InputError("the skill's prompts and the general prompts are the same file")
    if skill_id in leave_out:
        raise InputError(f"skill {skill_id!r} cannot be both fitted and left out")
    others = [name for name in _ranked(file, leave_out) if name != skill_id]
    earlier, near = evidence_for_refit(file, others), near_miss_class(skill_id)
    given = {BACKBONE_CLASS: general, skill_id: skill} | ({near: near_miss} if near_miss else {})
    # Stored φ that stays in use ties the fit to its layer, and to the earlier general prompts.
    builds_on_earlier = bool(file.header.get("router")) and any(
        name in earlier.classes and name not in given for name in (*others, *leave_out, near)
    )
    layers = _candidate_layers(file, record, settings.phi_layer, builds_on_earlier, leave_out)
    rows = {name: _choose(name, given[name].fit, settings.max_prompts) for name in given}
    kept = {name: old for name, old in earlier.classes.items() if name not in given}
    if builds_on_earlier:
        kept[BACKBONE_CLASS] = earlier.classes[BACKBONE_CLASS]
        known = set(kept[BACKBONE_CLASS].phi_digests)
        rows[BACKBONE_CLASS] = [row for row in rows[BACKBONE_CLASS] if row.digest not in known]

    backbone = backbone or Loader(file, Settings.for_gates()).load()
    spec = (
        file.header["router"]["phi"]
        if builds_on_earlier
        else phi_spec(Frames.from_file(file).classic, 0)
    )
    by_layer = {layer: dict(kept) for layer in layers}
    for name, prompts in given.items():
        texts = [row.prompt for row in rows[name]]
        old = earlier.classes.get(name) or ClassEvidence(np.empty(0), [])
        used = {*old.used_digests, *old.phi_digests, *(row.digest for row in prompts.trained_on)}
        for layer, phi in read_phi(
            backbone, texts, layers, spec.get("prefix_ids", []), progress
        ).items():
            if not np.isfinite(phi).all():
                raise InputError(f"{path}: the hidden state after layer {layer} is not finite")
            by_layer[layer][name] = ClassEvidence(
                np.concatenate([phi, old.phi]) if name in kept else phi,
                [row.digest for row in rows[name]] + (old.phi_digests if name in kept else []),
                sorted(used),
                list(prompts.gate) or old.gate_rows,
            )
    names = [BACKBONE_CLASS, *sorted([*others, skill_id])]
    fit, digests = _search(by_layer, names, settings.goal, settings.fixed, progress)

    measured = _measured(fit, names) | {
        "general_sha256": general.file_sha256,
        "in_sha256": skill.file_sha256,
        "fitted_skill": skill_id,
        "n_skill_prompts": len(rows[skill_id]),
        "n_general_prompts": int((fit.labels == 0).sum()),
        "false_accept_bound": settings.goal.false_accept_bound,
    }
    reference = Evidence(by_layer[fit.layer]).save_beside(file.path)
    staled = _commit(file, fit, names, spec, measured, reference)
    return {
        "file": str(path),
        "skill": skill_id,
        "measured": measured,
        "stale_regate": staled,
        "evidence": reference,
        "misrouted": _misrouted(fit, names, digests, [*chain(*rows.values())]),
    }


def refit_router(
    path: StrPath,
    progress: Progress = silent,
    leave_out: Collection[str] = (),
    bring_back: Collection[str] = (),
) -> None:
    """Fit the router again for the skills that remain, from the φ in the evidence alone.

    `bring_back` names skills that an earlier fit left out. They must not be retired.
    """
    file = cmf.open(path)
    for name in bring_back:
        if Status.RETIRED.holds(file.skill(name)):
            raise InputError(f"skill {name!r} is retired, so the router cannot rank it")
    names = [BACKBONE_CLASS, *sorted({*_ranked(file, leave_out), *bring_back})]
    if len(names) == 1:
        raise InputError(f"{path} has no skill left for the router to rank")
    evidence, router = evidence_for_refit(file, names), file.header["router"]
    bound = false_accept_bound(file.header)
    goal = Goal(bound, len(evidence.classes[BACKBONE_CLASS].gate_rows) or Goal.general_prompts)
    fit, _ = _search({router["phi"]["layer"]: evidence.classes}, names, goal, Fixed(), progress)
    measured = (router.get("measured") or {}) | _measured(fit, names) | {"fitted_skill": None}
    _commit(file, fit, names, router["phi"], measured, evidence.save_beside(file.path))


def _ranked(file: cmf.CmfFile, leave_out: Collection[str]) -> list[str]:
    unwanted = {file.skill(name)["id"] for name in leave_out}
    return [skill["id"] for skill in scored_classes(file.header) if skill["id"] not in unwanted]


def _search(
    by_layer: Mapping[int, Mapping[str, ClassEvidence]],
    names: Sequence[str],
    goal: Goal,
    fixed: Fixed,
    progress: Progress,
) -> tuple[Fit, list[str]]:
    """The fit, and the digest of the prompt behind each of its samples."""
    classes, skills = next(iter(by_layer.values())), names[1:]
    near = [name for name in map(near_miss_class, skills) if name in classes]
    # One skill's near miss may be what a later skill is for.
    claimed = {digest for name in skills for digest in classes[name].phi_digests}
    chosen = {
        name: np.array([name not in near or d not in claimed for d in classes[name].phi_digests])
        for name in (BACKBONE_CLASS, *near, *skills)
    }
    groups = [[BACKBONE_CLASS, *near], *([name] for name in skills)]
    samples = {
        layer: [np.concatenate([kept[name].phi[chosen[name]] for name in g]) for g in groups]
        for layer, kept in by_layer.items()
    }
    digests = [d for name in chosen for d in compress(classes[name].phi_digests, chosen[name])]
    near_misses = sum(int(chosen[name].sum()) for name in near)
    return search(samples, goal, fixed, progress, near_misses), digests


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
        what = f"prompts for {name!r}" if "." not in name else "near misses"
        what = "general prompts" if name == BACKBONE_CLASS else what
        raise InputError(f"the router needs at least {MIN_PROMPTS} different {what}")
    return shuffled(unique)[: limit or None]


def last_fifth(depth: int) -> range:
    """The layers that the router stays below, so that FFN skills have room above it."""
    return range(depth - math.ceil(depth / 5), depth)


def _candidate_layers(
    file: cmf.CmfFile,
    record: Json,
    asked: int | None,
    keep_current: bool,
    leave_out: Collection[str],
) -> list[int]:
    described = [s for s in file.skills.values() if s.get("selection") and s["id"] not in leave_out]
    records = [record, *described]
    touched = [layer for skill in records for layer in skill.get("layers", [])]
    depth = file.header["arch"]["num_layers"]
    limit = min(touched, default=max(last_fifth(depth).start, 1))
    if keep_current:
        current = file.header["router"]["phi"]["layer"]
        if asked not in (None, current):
            raise InputError(
                f"earlier prompts were read at layer {current}, so --phi-layer cannot change"
            )
        asked = current
    if limit == 0 or (asked is not None and not 0 <= asked < min(touched, default=depth)):
        raise InputError(
            f"φ must be taken below layer {min(touched, default=depth)}, where skills begin"
        )
    if asked is not None:
        return [asked]
    return trial_layers(limit)


def trial_layers(limit: int) -> list[int]:
    """Where the router tries to read φ, if it must stay below layer `limit`."""
    return sorted({max(round(share * limit) - 1, 0) for share in _LAYER_DEPTHS})


def _measured(fit: Fit, names: Sequence[str]) -> Json:
    target, general = np.asarray(fit.held_out.target), fit.labels == 0
    in_scope, near = fit.labels > 0, fit.labels == NEAR_MISS
    hit, accepts = target == fit.labels, int((target[general] > 0).sum())
    novel = np.asarray(fit.held_out.outcome)[in_scope] == Outcome.NOVEL
    return {
        "set": "calibration",
        "n_in": int(in_scope.sum()),
        "n_general": int(general.sum()),
        "in_scope_recall": float(hit[in_scope].mean()),
        "false_accept": accepts / int(general.sum()),
        "false_accept_upper95": upper95(accepts, int(general.sum())),
        "n_near_miss": int(near.sum()),
        "near_miss_diverted": float((target[near] > 0).mean()) if near.any() else None,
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
        "fitter": "cmfjax: trained descriptors, cross-validated",
        "phi_backend": jax.default_backend(),
    }


def _misrouted(
    fit: Fit, names: Sequence[str], digests: Sequence[str], rows: Sequence[Row]
) -> list[Json]:
    errors, target = np.asarray(fit.held_out.errors), np.asarray(fit.held_out.target)
    by_digest, wanted = {row.digest: row for row in rows}, np.maximum(fit.labels, 0)
    return [
        {
            "file": row.file,
            "line": row.line,
            "prompt": row.prompt,
            "expect": names[wanted[sample]].lstrip("@"),
            "target": names[target[sample]].lstrip("@"),
            "score": float(errors[sample, 0] - errors[sample, 1:].min()),
        }
        for sample in np.flatnonzero(target != wanted).tolist()
        if (row := by_digest.get(digests[sample]))
    ]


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
            elif skill.get("kind") and skill.get("selection"):
                left_out = not Status.RETIRED.holds(skill)
                if left_out or skill["selection"].get("phi_layer") != fit.layer:
                    del skill["selection"]
            if skill.get("kind"):
                origin = skill.get("origin")
                kept = origin if isinstance(origin, dict) else {"earlier": origin}
                skill["origin"] = kept | {"evidence": evidence}
            if make_stale(skill):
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
