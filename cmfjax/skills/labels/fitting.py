"""Fitting a label head. Held-out scores set its balance, its confidence and when it declines."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cmfjax._io.files import Json
from cmfjax._numeric.stats import proportion
from cmfjax.data import Row
from cmfjax.data.labelling import Labelling
from cmfjax.data.variants import Variant
from cmfjax.routing.labels.skill import pick
from cmfjax.routing.labels.spelling import spelling_features, weigh
from cmfjax.routing.phi import unit_rows
from cmfjax.skills.labels import declining
from cmfjax.skills.labels.calibration import calibrate, probabilities
from cmfjax.skills.labels.ridge import Balance, Points, solve

BUCKETS = 1 << 14
# For short messages, for long or noisy ones, and for labels that only the spelling shows.
_BALANCES = (Balance(0.13, 0.09), Balance(0.5, 0.15), Balance(0.6, 0.5), Balance(0.95, 0.1))
_SEARCH_ROWS = 2500
# An example as far away as the average one has e to the minus this of the say of an equal one.
_REACH = 2.0
# A long message gives many tries, so a part of one must look more familiar than a whole one.
_PASSAGE_QUANTILE = 0.04
_SUSPECT_ODDS, _SUSPECTS_LISTED = 9, 200


@dataclass(frozen=True)
class Lesson:
    """What a head learns. Variants and near misses set no threshold and no figure."""

    rows: Sequence[Row]
    labelling: Labelling
    variants: Sequence[Variant] = ()
    near_misses: Sequence[Row] = ()

    @property
    def texts(self) -> list[str]:
        """Each prompt once, and then the variants and the near misses."""
        own = dict.fromkeys(row.prompt for row in self.rows)
        return [*own, *(v.text for v in self.variants), *(r.prompt for r in self.near_misses)]

    @property
    def several(self) -> bool:
        return self.labelling.separator is not None


@dataclass(frozen=True)
class Declining:
    gate_size: int
    """The number of examples on which recall and precision will be judged."""
    min_precision: float | None = None
    share: float | None = None


@dataclass(frozen=True)
class FittedHead:
    tensors: dict[str, np.ndarray]
    settings: Json
    """The record's own fields, except those that say how states are read."""
    measured: Json
    """On held-out scores, but the search saw them, so a little optimistic."""


@dataclass(frozen=True)
class _Problem:
    """One entry for each of a lesson's texts."""

    points: Points
    targets: np.ndarray
    groups: np.ndarray
    """The spellings and variants of one prompt share a number, and are held out together."""
    place_of_row: np.ndarray
    wanted: np.ndarray
    """The labels of each row. A prompt's target is the mean of its rows'."""
    tensors: dict[str, np.ndarray]

    @classmethod
    def of(cls, lesson: Lesson, states: np.ndarray, standardise: bool) -> "_Problem":
        by_prompt = {row.prompt: row for row in lesson.rows}
        places = {prompt: place for place, prompt in enumerate(by_prompt)}
        place_of_row = np.array([places[row.prompt] for row in lesson.rows])
        wanted = lesson.labelling.targets(lesson.rows)
        targets = np.zeros((len(states), wanted.shape[1]), np.float32)
        np.add.at(targets, place_of_row, wanted / np.bincount(place_of_row)[place_of_row, None])
        for place, variant in enumerate(lesson.variants, len(places)):
            targets[place] = targets[places[variant.row.prompt]]
        sources = [*by_prompt.values(), *(v.row for v in lesson.variants), *lesson.near_misses]
        groups = np.unique([row.digest[::-1] for row in sources], return_inverse=True)[1]

        centre, scales = np.zeros_like(states[0]), np.ones_like(states[0])
        if standardise:
            centre, scales = states.mean(0), 1 / (states.std(0) + 1e-6)
        x = unit_rows((states - centre) * scales)
        sharpness = _REACH / max(float(x[: len(places)].var(0).sum()), 1e-3)
        spelling, rarity = weigh(spelling_features(lesson.texts, BUCKETS))
        tensors = {"centre": centre, "scales": scales, "rarity": rarity, "examples": x}
        tensors["sharpness"] = np.array([sharpness], np.float32)
        return cls(Points(x, spelling, sharpness), targets, groups, place_of_row, wanted, tensors)

    def best_balance(self, trusted: np.ndarray, several: bool) -> Balance:
        """Searched on a sample of the prompts, which takes the `trusted` places first."""
        own = np.arange(self.place_of_row.max() + 1)
        sample = own[np.lexsort((self.groups[own], ~np.isin(own, trusted)))][:_SEARCH_ROWS]
        points, targets, judged = (
            self.points[sample],
            self.targets[sample],
            np.isin(sample, trusted),
        )

        def loss(balance: Balance) -> float:
            scores = solve(points, targets, self.groups[sample], balance).held_out
            return calibrate(scores[judged], targets[judged], several)[0]

        return min(_BALANCES, key=loss)


def fit_head(
    lesson: Lesson,
    states: np.ndarray,
    limits: Declining,
    standardise: bool = False,
    unseen: Collection[str] | None = None,
) -> FittedHead:
    """`states` are those of `lesson.texts`. A decoder's must be standardised.

    If they come from an encoder that was tuned on some rows, only the others can say how good the
    head is. `unseen` holds their digests.
    """
    problem, several = _Problem.of(lesson, states, standardise), lesson.several
    is_trusted = np.array([unseen is None or row.digest in unseen for row in lesson.rows])
    trusted, wanted = problem.place_of_row[is_trusted], problem.wanted[is_trusted]
    balance = problem.best_balance(trusted, several)
    weights, lexicon, scores = solve(problem.points, problem.targets, problem.groups, balance)
    calibration = calibrate(scores[trusted], wanted, several)[1]
    shares = probabilities(scores[trusted], calibration, several)
    chosen, confidence = pick(shares, several)
    right = (chosen == wanted).all(1)

    own = len(states) - len(lesson.near_misses)
    x = problem.points.meaning[:own]
    signs = np.stack([scores[:own].max(1), declining.nearness(x, problem.groups[:own])], 1)
    blend = 1 / (signs[trusted].std(0) + 0.01)
    slices = [""] * (own - len(lesson.variants)) + [variant.slice for variant in lesson.variants]
    allowance = declining.allowance(x, signs @ blend, np.unique(slices, return_inverse=True)[1])
    similarity = (signs @ blend + x @ allowance)[trusted]
    share = declining.usual_share(limits.gate_size) if limits.share is None else limits.share
    least = declining.thresholds(
        confidence, similarity, right, share, limits.gate_size, limits.min_precision
    )
    answered = (confidence >= least["min_confidence"]) & (similarity >= least["min_similarity"])

    tensors = problem.tensors | {"weights": weights, "lexicon": lexicon, "allowance": allowance}
    settings = least | {
        "names": [*lesson.labelling.names],
        "separator": lesson.labelling.separator,
        "passage_similarity": float(np.quantile(similarity, _PASSAGE_QUANTILE)),
        "buckets": BUCKETS,
        "examples": own,
        "near_misses": len(lesson.near_misses),
        "min_precision": limits.min_precision,
    }
    rows = [*compress(lesson.rows, is_trusted)]
    measured = {
        "labels": len(lesson.labelling.names),
        "fewest_examples": int(problem.wanted.sum(0).min()),
        "balance": balance._asdict(),
        "accuracy": proportion(int(right.sum()), len(right)),
        "mean_confidence": float(confidence.mean()),
        "coverage": float(answered.mean()),
        "precision": proportion(int(right[answered].sum()), int(answered.sum())),
        **_mistakes(rows, lesson.labelling, shares, wanted),
    }
    return FittedHead(tensors | {"calibration": calibration, "blend": blend}, settings, measured)


def cross_validate(
    lesson: Lesson, states: np.ndarray, folds: np.ndarray, standardise: bool = False
) -> np.ndarray:
    """Whether each row is answered rightly by a head that learned the other folds."""
    problem, several = _Problem.of(lesson, states, standardise), lesson.several
    places, groups = problem.place_of_row, np.zeros(len(states), int)
    groups[places] = folds
    balance = problem.best_balance(places, several)
    scores = solve(problem.points, problem.targets, groups, balance).held_out[places]
    shares = probabilities(scores, calibrate(scores, problem.wanted, several)[1], several)
    return (pick(shares, several)[0] == problem.wanted).all(1)


def _mistakes(
    rows: Sequence[Row], labelling: Labelling, shares: np.ndarray, wanted: np.ndarray
) -> Json:
    """The rows that the other examples speak clearly against, the clearest first."""
    several, names = labelling.separator is not None, np.array(labelling.names, object)
    chosen, confidence = pick(shares, several)
    given = np.where(wanted, shares, 1 - shares if several else 1).prod(1)
    odds = confidence / np.maximum(given, 1e-12)
    suspects = [i for i in np.argsort(-odds) if odds[i] >= _SUSPECT_ODDS and confidence[i] > 0.5]
    return {
        "suspects": len(suspects),
        "mislabelled": [
            {
                "file": rows[index].file,
                "line": rows[index].line,
                "prompt": rows[index].prompt,
                "given": rows[index].response,
                "likelier": labelling.write(names[chosen[index]]),
                "confidence": float(confidence[index]),
            }
            for index in suspects[:_SUSPECTS_LISTED]
        ],
    }
