"""Choosing where to cut the router's scores, by the chance of then passing G3."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from scipy import special, stats

from cmfjax._numeric.stats import upper95

FALSE_ACCEPT_BOUND, MIN_GENERAL_PROMPTS, MIN_RECALL = 0.02, 500, 0.90
NEAR_MISS = -1
"""The label of a near miss. General prompts have 0, and each skill its row."""
VARIED, BESIDES = -2, -3
"""The labels of samples that are no trials: a skill prompt's variant, and the backbone's extras."""
_RECALL_GATE_SIZE = 300
# Among settings that would pass, a diverted general prompt costs this much more than nothing,
# and missed skill prompts cost little until they mount up.
_FALSE_ACCEPT_COST, _SQUARED_MISS_COST = 5.0, 40.0
_DIVERSION_COST, _VARIANT_MISS_COST = 1.5, 0.8
# A diverted prompt that the skill declines does no harm. It counts a little, or the router would
# let through what only it can tell apart, such as a request to translate one of the skill's own.
_DECLINED_WEIGHT = 0.1
# Counts are smoothed over this share of the distance between the classes, which puts the
# threshold midway when they do not overlap.
_SMOOTHING = 0.03


@dataclass(frozen=True)
class Goal:
    """The gate that the router will face."""

    false_accept_bound: float = FALSE_ACCEPT_BOUND
    general_prompts: int = 1000
    declined: np.ndarray | None = field(default=None, compare=False)
    """`[trials, skills]`: the general prompts that a skill would turn away itself."""
    _weights: np.ndarray | float = field(default=1.0, compare=False)

    def given(self, errors: np.ndarray) -> "Goal":
        """For samples with these `errors`, each of which would go to its nearest skill."""
        if self.declined is None:
            return self
        trials, weights = len(self.declined), np.ones(len(errors))
        harmless = self.declined[np.arange(trials), errors[:trials, 1:].argmin(1)]
        weights[:trials] = np.where(harmless, _DECLINED_WEIGHT, 1)
        return replace(self, _weights=weights)

    def merit(self, accepted: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Merit of `[K]` settings, from how far each accepts each sample: `[K, N]`, 0 to 1."""
        members = labels[:, None] == np.arange(NEAR_MISS, labels.max() + 1)
        counts, totals = (accepted * self._weights) @ members, members.sum(0)
        diverted = counts[:, 0] / max(totals[0], 1)
        accepts, general = counts[:, 1], totals[1]
        misses, sizes = totals[2:] - counts[:, 2:], totals[2:]
        allowed = _allowed_accepts(self.false_accept_bound, self.general_prompts)
        chance = _chance_of_at_most(allowed, self.general_prompts, accepts, general)
        allowed_misses = round((1 - MIN_RECALL) * _RECALL_GATE_SIZE)
        chance *= _chance_of_at_most(allowed_misses, _RECALL_GATE_SIZE, misses, sizes).prod(1)
        missed = np.square(misses / sizes).mean(1)
        cost = _FALSE_ACCEPT_COST * accepts / general + _SQUARED_MISS_COST * missed
        if (varied := labels == VARIED).any():
            cost += _VARIANT_MISS_COST * (1 - accepted[:, varied].mean(1))
        return chance - cost - _DIVERSION_COST * diverted


@cache
def _allowed_accepts(bound: float, prompts: int) -> int:
    return next((k - 1 for k in range(1, prompts + 1) if upper95(k, prompts) > bound), prompts)


def _chance_of_at_most(
    limit: int, trials: int, seen: np.ndarray, of: np.ndarray | int
) -> np.ndarray:
    """Posterior predictive, under Jeffreys' prior, after `seen` events in `of` trials."""
    counts = np.arange(limit + 1).reshape(-1, *[1] * seen.ndim)
    return stats.betabinom.pmf(counts, trials, seen + 0.5, of - seen + 0.5).sum(0)


def leads(errors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The nearest skill's lead over the backbone; -inf where that is the wrong skill."""
    nearest = errors[:, 1:].argmin(1) + 1
    return np.where(
        (labels <= 0) | (labels == nearest), errors[:, 0] - errors[:, 1:].min(1), -np.inf
    )


def best_threshold(
    goal: Goal, lead: np.ndarray, labels: np.ndarray, fixed: float | None = None
) -> tuple[float, float]:
    """The lead that a skill should have to beat, and the merit of asking for it."""
    thresholds, softness = _candidates(lead, labels)
    thresholds = thresholds if fixed is None else np.array([fixed])
    merit = goal.merit(special.expit((lead - thresholds[:, None]) / softness), labels)
    return float(thresholds[merit.argmax()]), float(merit.max())


def best_handicaps(goal: Goal, errors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What to add to each class's error, so that one margin is the best threshold of every skill.

    Otherwise the skill that is nearest to general prompts would cost all the others their recall.
    """
    lead, nearest = leads(errors, labels), errors[:, 1:].argmin(1)
    thresholds, softness = _candidates(lead, labels)
    own = np.full(errors.shape[1] - 1, best_threshold(goal, lead, labels)[0])
    for skill in [*range(len(own))] * 2:
        tried = np.where(nearest == skill, thresholds[:, None], own[nearest])
        own[skill] = thresholds[
            goal.merit(special.expit((lead - tried) / softness), labels).argmax()
        ]
    return np.append(0, own - own.min())


def _candidates(lead: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """The thresholds to try, and the distance over which one is smoothed."""
    low = np.median(lead[labels == 0])
    in_scope = lead[(labels > 0) & np.isfinite(lead)]
    width = max(np.median(in_scope) - low, 1e-6) if len(in_scope) else 1e-6
    return low + width * np.linspace(0, 1.2, 121), _SMOOTHING * width / 2


def best_temperature(errors: np.ndarray, labels: np.ndarray) -> float:
    """The softmax temperature under which the true classes are likeliest."""
    temperatures = 1e-3 * 1.15 ** np.arange(80)
    rows = np.flatnonzero(labels >= NEAR_MISS)
    labels = np.maximum(labels[rows], 0)
    likelihood = [special.log_softmax(-errors / t, 1)[rows, labels].sum() for t in temperatures]
    return float(temperatures[np.argmax(likelihood)])


def best_novelty_limit(
    goal: Goal, novelty: np.ndarray, accepted: np.ndarray, labels: np.ndarray, share: float | None
) -> float:
    """θ: above every accepted skill prompt, unless a lower one turns away enough general prompts.

    With `share`, the θ that rejects that share of the skill prompts instead.
    """
    own = labels > 0
    in_scope = novelty[(own | (labels == VARIED)) & accepted if share is None else own]
    if not len(in_scope):
        return 0.999
    shares = np.array([0, 0.0025, 0.005, 0.01, 0.03] if share is None else [share])
    limits = np.quantile(in_scope, 1 - shares, method="higher") + np.where(shares, 1e-4, 0.02)
    merit = goal.merit(accepted & (novelty <= limits[:, None]), labels)
    return float(min(limits[merit.argmax()], 0.999))
