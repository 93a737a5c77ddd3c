"""Answers that need no language model, which a skill must be worth more than."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cmfjax.data import Row, responses
from cmfjax.data.labelling import Labelling
from cmfjax.data.rows import decided_by_context
from cmfjax.data.similarity import nearest
from cmfjax.routing.labels.skill import pick


def tidied(rows: Sequence[Row], labelling: Labelling) -> list[Row]:
    """With each response as a label skill would write it."""
    pairs = zip(rows, responses.answers(rows), strict=True)
    return [replace(row, response=labelling.tidy(text)) for row, text in pairs]


def baseline_answers(
    known: Sequence[Row], rows: Sequence[Row], labelling: Labelling | None
) -> dict[str, list[str]]:
    """By baseline. TF-IDF needs a closed set of answers, which `labelling` names."""
    found = {
        "commonest": [Counter(responses.answers(known or rows)).most_common(1)[0][0]] * len(rows)
    }
    if not labelling:
        found["copied_input"] = [row.prompt.strip() for row in rows]
    if decided_by_context(rows):
        found["without_context"] = _by_last_message(rows)
    if known:
        found["nearest_example"] = responses.answers(nearest(known, rows))
    if known and labelling and len(labelling.names) > 1:
        found["tfidf"] = by_tfidf(known, rows, labelling)
    return found


def _by_last_message(rows: Sequence[Row]) -> list[str]:
    """The best that can be done without reading the system prompt and the earlier turns."""
    said = defaultdict[str, Counter[str]](Counter)
    for row, answer in zip(rows, responses.answers(rows), strict=True):
        said[row.digest][answer] += 1
    return [said[row.digest].most_common(1)[0][0] for row in rows]


def by_tfidf(known: Sequence[Row], rows: Sequence[Row], labelling: Labelling) -> list[str]:
    """scikit-learn's logistic regression for each label, on words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier

    seen = (name for text in responses.answers(known) for name in labelling.read(text))
    labelling = replace(labelling, names=tuple(dict.fromkeys([*labelling.names, *seen])))
    words = TfidfVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True, max_features=100_000
    )
    each = LogisticRegression(C=30, solver="liblinear", dual=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # of labels that a fold lacks
        x = words.fit_transform([row.prompt for row in known])
        fitted = OneVsRestClassifier(each).fit(x, labelling.targets(known).astype(int))
    shares = fitted.predict_proba(words.transform([row.prompt for row in rows]))
    names = np.array(labelling.names, object)
    return [labelling.write(names[own]) for own in pick(shares, bool(labelling.separator))[0]]
