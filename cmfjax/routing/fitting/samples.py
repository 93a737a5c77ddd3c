"""From the evidence to what the search is given: its trials, and the extras beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from cmfjax._io.progress import Progress
from cmfjax.routing.descriptors import BACKBONE_CLASS
from cmfjax.routing.evidence import (
    BESIDES_CLASS,
    ClassEvidence,
    near_miss_class,
    quoted_class,
    variants_class,
)
from cmfjax.routing.fitting.search import Extras, Fit, Fixed, search
from cmfjax.routing.fitting.thresholds import Goal

ByLayer = Mapping[int, Mapping[str, ClassEvidence]]
_NEIGHBOURS, _MOST = 7, 4


def search_evidence(
    by_layer: ByLayer, names: Sequence[str], goal: Goal, fixed: Fixed, progress: Progress
) -> tuple[Fit, list[str]]:
    """The fit, and the digest of the prompt behind each of its trials."""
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
    extras = _extras(by_layer, names, near, digests, claimed)
    declined = np.array([np.isin(digests, classes[name].declined) for name in skills]).T
    declined[len(classes[BACKBONE_CLASS].phi) :] = False
    goal = replace(goal, declined=declined)
    return search(samples, goal, fixed, progress, near_misses, extras), digests


def _extras(
    by_layer: ByLayer,
    names: Sequence[str],
    near: Sequence[str],
    trials: Sequence[str],
    claimed: set[str],
) -> Extras | None:
    classes, place = next(iter(by_layer.values())), {d: i for i, d in enumerate(trials)}
    row_of = {variants_class(name): row for row, name in enumerate(names)}
    row_of |= dict.fromkeys([BESIDES_CLASS, *map(variants_class, near)], 0)
    unclaimed = {name for name, row in row_of.items() if not row}
    row_of |= dict.fromkeys(map(quoted_class, names[1:]), 0)
    chosen = {
        name: [
            i
            for i, d in enumerate(classes[name].phi_digests)
            if name not in unclaimed or d not in claimed
        ]
        for name in row_of
        if name in classes
    }
    if not any(chosen.values()):
        return None
    return Extras(
        {
            layer: np.concatenate([kept[name].phi[some] for name, some in chosen.items()])
            for layer, kept in by_layer.items()
        },
        np.array([row_of[name] for name, some in chosen.items() for _ in some]),
        np.array([place.get(classes[n].phi_digests[i], -1) for n in chosen for i in chosen[n]]),
    )


def in_territory(stored: np.ndarray, skill: np.ndarray, general: np.ndarray) -> np.ndarray:
    """Which `stored` general prompts have mostly a new skill's prompts for neighbours.

    They were general when an earlier skill was taught, and would now teach the router to miss.
    """
    known = np.concatenate([skill, general, stored])
    centred = known - np.concatenate([general, stored]).mean(0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12
    first = len(known) - len(stored)
    likeness = centred[first:] @ centred.T
    np.fill_diagonal(likeness[:, first:], -np.inf)
    return (np.argsort(-likeness, 1)[:, :_NEIGHBOURS] < len(skill)).sum(1) >= _MOST
