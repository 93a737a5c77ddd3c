"""`teach --dry-run`: what a run would read, do, score and cost. No gate row is scored."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cmfjax._io.files import Json, StrPath, finite_json
from cmfjax._io.progress import Progress, silent
from cmfjax._numeric.stats import mean_interval, proportion
from cmfjax.data import Row, responses
from cmfjax.data.families import near_copies
from cmfjax.data.labelling import Labelling
from cmfjax.data.rows import shuffled
from cmfjax.gates.checks.baselines import baseline_answers, tidied
from cmfjax.gates.checks.quality_words import BASELINES, central, interval, metric_label
from cmfjax.gates.checks.scorers import ExactMatch, Scorer, choose_scorer
from cmfjax.model.settings import computing_in
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.methods.labels import Labels
from cmfjax.teach.preflight.estimate import preflight
from cmfjax.teach.preparation import Prepared
from cmfjax.teach.stages.plan import seal_backbone

_VERSION, _FOLDS = 1, 5
# These keep it to seconds. A sample scores lower than all the examples will.
_MOST_ROWS, _MOST_CHARACTERS = 4000, 400_000


def dry_run(
    config: TeachConfig, *, cache: StrPath | None = None, progress: Progress = silent
) -> Json:
    """What `teach` would read and do, its cross-validated score, and its cost. No model is written.

    `lines` say it in words. Only a label head has a `score`, as other skills must be trained first.
    """
    with computing_in(config.precision), tempfile.TemporaryDirectory() as scratch:
        prepared = Prepared.of(replace(config, teacher_calls=0))
        method = prepared.method
        shop = prepared.workshop(Path(scratch), Path(cache) if cache else None, False, progress)
        seal_backbone(shop)
        inputs, estimate = shop.inputs, preflight(shop, method, config.identity_tokens)
        rows = _sample(inputs.taught)
        folds = np.zeros(len(rows), int)
        for number, family in enumerate(near_copies(rows, weighs=True)):
            folds[family] = number % _FOLDS
        right = method.cross_validate(shop, rows, folds)
    labelling = Labelling.of(inputs.taught)
    if isinstance(method, Labels):
        rows, scorer = tidied(rows, labelling), ExactMatch()
    else:
        rows, scorer = [*map(responses.without_thinking, rows)], choose_scorer(config.metric, rows)
    closed = isinstance(method, Labels) or responses.is_closed_set(inputs.taught)
    scores = {
        "metric": scorer.name,
        "folds": _FOLDS,
        "rows": len(rows),
        "score": None if right is None else proportion(int(right.sum()), len(right)),
        "baselines": _baselines(rows, folds, scorer, labelling if closed else None),
    }
    data, encoder = inputs.describe(), shop.encoder and shop.encoder.settings["name"]
    read = (f"{s['rows']} {name} ({s['source']})" for name, s in data["sets"].items())
    lines = [
        f"Rows: {', '.join(read)}.",
        *([] if prepared.why else [f"Method: {method.name}."]),
        *prepared.remarks,
        *estimate["lines"],
        _in_words(scores, len(inputs.taught)),
    ]
    chosen = {"method": {"name": method.name, "why": prepared.why}, "encoder": encoder}
    found = {"data": data, "cross_validation": scores, "preflight": estimate, "lines": lines}
    return finite_json({"version": _VERSION} | chosen | found)


def _sample(rows: Sequence[Row]) -> list[Row]:
    chosen = shuffled(rows)[:_MOST_ROWS]
    fitting = np.cumsum([len(row.prompt) for row in chosen]) <= _MOST_CHARACTERS
    return chosen[: max(int(fitting.sum()), 20 * _FOLDS)]


def _baselines(
    rows: Sequence[Row], folds: np.ndarray, scorer: Scorer, labelling: Labelling | None
) -> Json:
    scores: dict[str, list[float]] = {}
    for fold in np.unique(folds):
        known, held = (
            [r for r, f in zip(rows, folds, strict=True) if (f == fold) == out]
            for out in (False, True)
        )
        for name, answers in baseline_answers(known, held, labelling).items():
            scores.setdefault(name, []).extend(map(scorer.score, answers, held))
    return {
        name: proportion(int(sum(found)), len(found)) if scorer.binary else mean_interval(found)
        for name, found in scores.items()
    }


def _in_words(scores: Json, taught: int) -> str:
    others = ", ".join(f"{BASELINES[n]} {central(s):.3f}" for n, s in scores["baselines"].items())
    own = interval(scores["score"]) if scores["score"] else "unknown until it is trained"
    some = f"{scores['rows']} of the {taught}" if scores["rows"] < taught else f"the {taught}"
    return (
        f"In {scores['folds']}-fold cross-validation on {some} examples that are not the gate's, "
        f"the skill's {metric_label(scores)} is {own}; {others}."
    )
