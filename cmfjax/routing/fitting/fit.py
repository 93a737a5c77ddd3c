"""`route-fit`: fit the router for one skill, refit the other classes, and commit the result."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.encoder import ENCODER, describe_layer, router_layer
from cmfjax.cmf.kinds import kind_of
from cmfjax.cmf.kinds.labels import reads_encoder
from cmfjax.cmf.status import Status
from cmfjax.data import Row
from cmfjax.data.rows import distinct, shuffled
from cmfjax.errors import InputError
from cmfjax.model.chat.frames import Frames
from cmfjax.model.loading import Loader
from cmfjax.model.settings import Settings
from cmfjax.routing.descriptors import BACKBONE_CLASS, scored_classes
from cmfjax.routing.evidence import (
    BESIDES_CLASS,
    ClassEvidence,
    Evidence,
    near_miss_class,
    quoted_class,
    recorded_digest,
    variants_class,
)
from cmfjax.routing.features import Features
from cmfjax.routing.fitting import outcome
from cmfjax.routing.fitting.samples import in_territory, search_evidence
from cmfjax.routing.fitting.search import Fixed
from cmfjax.routing.fitting.thresholds import Goal
from cmfjax.routing.fitting.widening import Texts, extra_texts
from cmfjax.routing.labels.skill import LabelSkill
from cmfjax.routing.phi import ENCODER_SPEC, phi_spec

MIN_PROMPTS = 5
_NOTHING = ClassEvidence(np.empty(0), [])
# Early layers mind typing least, and later ones tell topics apart by more than their words.
_LAYER_DEPTHS = (0.33, 0.5, 0.67, 1.0)


@dataclass(frozen=True)
class Prompts:
    """One class's prompts, and what else its evidence should keep."""

    fit: Sequence[Row]
    file_sha256: str | None = None
    trained_on: Sequence[Row] = ()
    gate: Sequence[Row] = ()
    lesson: Json | None = None


@dataclass(frozen=True)
class FitSettings:
    phi_layer: int | None = None
    max_prompts: int = 4000
    """For each class; 0 for no limit."""
    fixed: Fixed = field(default_factory=Fixed)
    goal: Goal = field(default_factory=Goal)
    widen: bool = True
    """Also fit on variants of the prompts, on chit-chat and on `besides`."""
    besides: Sequence[Row] = ()
    """More prompts for the backbone. They are of other traffic, so they count in no bound."""
    excluded: Collection[str] = ()
    """The digests of prompts that are no longer general, though an earlier fit took them so."""


def fit_router(
    path: StrPath,
    skill_id: str,
    skill: Prompts,
    general: Prompts,
    settings: FitSettings,
    features: Features | None = None,
    progress: Progress = silent,
    near_miss: Prompts | None = None,
    leave_out: Collection[str] = (),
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
    features = features or Features.of(file, cache(Loader(file, Settings.for_gates()).load), True)
    if builds_on_earlier:
        spec = file.header["router"]["phi"]
        if spec["pool"] == "key_span":
            raise InputError("this file's router pools φ by key_span, which is not implemented")
    else:
        spec = ENCODER_SPEC if ENCODER in layers else phi_spec(Frames.from_file(file).classic, 0)
    prefix = spec.get("prefix_ids", [])
    texts = {n: Texts([r.prompt for r in own], [r.digest for r in own]) for n, own in rows.items()}
    if settings.widen:
        gates = [
            *(p.gate for p in given.values()),
            *(c.gate_rows for c in earlier.classes.values()),
        ]
        gating = {row.digest for row in chain(*gates)}
        readable = partial(features.can_read, layers=layers, prefix_ids=prefix)
        texts |= extra_texts(readable, skill_id, ENCODER in layers, rows, settings.besides, gating)
    replaced = {*texts, BESIDES_CLASS, quoted_class(skill_id), *map(variants_class, given)}
    kept = {name: old for name, old in earlier.classes.items() if name not in replaced}

    by_layer = {layer: dict(kept) for layer in layers}
    for name, (own, digests) in texts.items():
        prompts, old = given.get(name, Prompts([])), earlier.classes.get(name, _NOTHING)
        used = {*old.used_digests, *(row.digest for row in prompts.trained_on)}
        if name == BESIDES_CLASS:
            used |= {row.digest for row in settings.besides}.intersection(digests)
        else:
            used |= {*old.phi_digests}
        for layer, phi in features.read(own, layers, prefix, progress).items():
            if not np.isfinite(phi).all():
                raise InputError(f"{path}: what {describe_layer(layer)} gives is not finite")
            gate, lesson = list(prompts.gate) or old.gate_rows, prompts.lesson or old.lesson
            by_layer[layer][name] = ClassEvidence(phi, digests, sorted(used), gate, lesson=lesson)
    forgotten = 0
    if builds_on_earlier:
        [classes], stored = by_layer.values(), earlier.classes[BACKBONE_CLASS]
        classes[BACKBONE_CLASS], forgotten = _with_stored_general(
            classes[BACKBONE_CLASS], stored, classes[skill_id], settings.excluded
        )
    names = [BACKBONE_CLASS, *sorted([*others, skill_id])]
    for name in names[1:]:
        declined = _declined(file, name, features, rows[BACKBONE_CLASS])
        for classes in by_layer.values():
            classes[name] = replace(
                classes[name], declined=sorted({*classes[name].declined, *declined})
            )
    fit, digests = search_evidence(by_layer, names, settings.goal, settings.fixed, progress)

    measured = outcome.figures(fit, names) | {
        "general_sha256": general.file_sha256,
        "in_sha256": skill.file_sha256,
        "fitted_skill": skill_id,
        "n_skill_prompts": len(rows[skill_id]),
        "n_general_prompts": int((fit.labels == 0).sum()),
        "false_accept_bound": settings.goal.false_accept_bound,
    }
    reference = Evidence(by_layer[fit.layer]).save_beside(file.path)
    staled = outcome.commit(file, fit, names, spec, measured, reference)
    return {
        "file": str(path),
        "skill": skill_id,
        "measured": measured,
        "stale_regate": staled,
        "evidence": reference,
        "no_longer_general": forgotten,
        "misrouted": outcome.misrouted(fit, names, digests, [*chain(*rows.values())]),
    }


def _declined(file: cmf.CmfFile, skill: str, features: Features, rows: Sequence[Row]) -> list[str]:
    """A head on the encoder knows its topic better than the router, which can then let more by."""
    if not reads_encoder(file.skill(skill)):
        return []
    choices = LabelSkill(file, skill, features).choose([r.prompt for r in rows], features.read)
    return [row.digest for row, choice in zip(rows, choices, strict=True) if choice.doubt]


def _with_stored_general(
    general: ClassEvidence, stored: ClassEvidence, skill: ClassEvidence, excluded: Collection[str]
) -> tuple[ClassEvidence, int]:
    """The new general prompts with the earlier ones, less how many now belong to `skill`."""
    again = set(general.phi_digests)
    others = np.flatnonzero([digest not in again for digest in stored.phi_digests])
    lost = in_territory(stored.phi[others], skill.phi, general.phi)
    lost |= np.array([stored.phi_digests[index] in excluded for index in others], bool)
    phi = np.concatenate([general.phi, stored.phi[others[~lost]]])
    digests = general.phi_digests + [stored.phi_digests[index] for index in others[~lost]]
    return replace(general, phi=phi, phi_digests=digests), int(lost.sum())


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
    layer = router_layer(file.header)
    assert layer is not None
    fit, _ = search_evidence({layer: evidence.classes}, names, goal, Fixed(), progress)
    measured = (router.get("measured") or {}) | outcome.figures(fit, names) | {"fitted_skill": None}
    outcome.commit(file, fit, names, router["phi"], measured, evidence.save_beside(file.path))


def _ranked(file: cmf.CmfFile, leave_out: Collection[str]) -> list[str]:
    unwanted = {file.skill(name)["id"] for name in leave_out}
    return [skill["id"] for skill in scored_classes(file.header) if skill["id"] not in unwanted]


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
        current = router_layer(file.header)
        if asked not in (None, current):
            raise InputError(
                f"earlier prompts were read at {describe_layer(current)}, so --phi-layer cannot "
                "change"
            )
        asked = current
    if asked == ENCODER or (asked is None and "encoder" in file.header):
        return [ENCODER]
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
