"""The label head's arithmetic, against scikit-learn and against leaving rows out for real."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.kernel_ridge import KernelRidge

from cmfjax._numeric.stats import lower95
from cmfjax.data import Row
from cmfjax.data.labelling import Labelling
from cmfjax.data.variants import Variant
from cmfjax.errors import InputError
from cmfjax.routing import LabelHead, classify
from cmfjax.routing.labels.skill import pick
from cmfjax.routing.labels.spelling import spelling_features
from cmfjax.skills.labels import ridge
from cmfjax.skills.labels.fitting import BUCKETS, Declining, Lesson, cross_validate, fit_head

AXES = np.eye(12, dtype=np.float32)


def blobs(count, seed, noise=1.5):
    """The spelling of these prompts says nothing."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    states = (3 * AXES[labels] + noise * rng.normal(size=(count, 12))).astype(np.float32)
    rows = [Row(f"{rng.random()}", "abc"[label], line=n) for n, label in enumerate(labels, 1)]
    return rows, states, labels


def fit(rows, states, limits=None, **more):
    return fit_head(Lesson(rows, Labelling.of(rows), **more), states, limits or Declining(400))


def run(fitted, states, texts=None):
    static = {
        "near_misses": fitted.settings["near_misses"],
        "several": bool(fitted.settings["separator"]),
    }
    head = LabelHead(**{k: np.float32(v) for k, v in fitted.tensors.items()}, **static)
    texts = texts or [row.prompt for row in blobs(len(states), 99)[0]]
    return map(np.asarray, classify(head, states, spelling_features(texts, BUCKETS).toarray()))


def answered(fitted, states):
    _, similarity = run(fitted, states)
    return float((similarity >= fitted.settings["min_similarity"]).mean())


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("parts", [1, 2])
def test_held_out_scores_are_those_of_fits_without_the_group(parts, monkeypatch):
    monkeypatch.setattr(ridge, "MOST_ROWS", 60 // parts)
    monkeypatch.setattr(ridge, "_BLOCK", 16)
    _, states, labels = blobs(60, 0)
    rng, targets = np.random.default_rng(1), AXES[labels, :3]
    x, words = unit(states), unit(np.float32(rng.random((60, 400)) < 0.02) + np.eye(60, 400))
    groups = np.append(np.arange(40), rng.integers(0, 40, 20))
    points = ridge.Points(x, sparse.csr_array(words.astype(np.float32)), 2.0)
    found = ridge.solve(points, targets, groups, ridge.Balance(0.3, 0.1))
    kernel = 0.7 * np.exp(2 * (x.astype(float) @ x.T - 1)) + 0.3 * words @ words.T

    def by_the_peer(kept):
        each = (np.flatnonzero(kept & (groups % parts == part)) for part in range(parts))
        peer = KernelRidge(0.1, kernel="precomputed")
        return (
            sum(peer.fit(kernel[np.ix_(r, r)], targets[r]).predict(kernel[:, r]) for r in each)
            / parts
        )

    wanted = [by_the_peer(groups != group)[row] for row, group in enumerate(groups)]
    np.testing.assert_allclose(found.held_out, wanted, atol=1e-4)
    stored = points.nearness(x @ x.T) @ found.weights + words @ found.lexicon
    np.testing.assert_allclose(stored, by_the_peer(groups >= 0), atol=1e-4)


def test_classify_is_the_fitted_regression_in_float64():
    rows, states, _ = blobs(90, 1)
    near, near_states, _ = blobs(20, 3)
    fitted = fit(rows, np.vstack([states, near_states]), near_misses=near)
    (asked, fresh, _), own = blobs(30, 2), fitted.tensors
    texts, x = [row.prompt for row in asked], unit(fresh.astype(float))
    words = unit(spelling_features(texts, BUCKETS).toarray() * own["rarity"])
    cosines = x @ unit(np.vstack([states, near_states])).T
    scores = np.exp(own["sharpness"] * (cosines - 1)) @ own["weights"] + words @ own["lexicon"]
    nearest = np.sort(cosines[:, :90])[:, -3:].mean(1)
    shares, similarity = run(fitted, fresh, texts)
    np.testing.assert_allclose(
        shares, special.softmax(own["calibration"][0] * scores, 1), atol=1e-4
    )
    np.testing.assert_allclose(similarity, own["blend"] @ [scores.max(1), nearest], atol=1e-3)


def test_confidence_is_calibrated_and_min_precision_holds_on_new_data():
    rows, states, _ = blobs(600, 1)
    fitted, (_, fresh, labels) = fit(rows, states, Declining(300, 0.93)), blobs(3000, 2)
    shares, _ = run(fitted, fresh)
    right, sure = shares.argmax(1) == labels, shares.max(1) >= fitted.settings["min_confidence"]
    assert shares.max(1).mean() == pytest.approx(right.mean(), abs=0.03)
    assert right.mean() < 0.93 < lower95(right[sure].sum(), sure.sum())
    with pytest.raises(InputError, match="precision of at most"):
        fit(rows, states, Declining(300, 0.999))


@pytest.mark.parametrize(("share", "declined"), [(0, 0), (0.08, 0.08), (None, 0.015)])
def test_the_head_declines_the_share_that_it_is_asked_to(share, declined):
    fitted = fit(*blobs(600, 1)[:2], Declining(400, share=share))
    assert fitted.measured["coverage"] == pytest.approx(1 - declined, abs=0.005)


def test_a_way_of_typing_is_learned_and_sets_no_figure():
    rows, states, _ = blobs(600, 1, noise=0.7)
    variants = [Variant(row, "capitals", row.prompt + "!") for row in rows[:150]]
    widened = fit(rows, np.vstack([states, states[:150] + 6 * AXES[11]]), variants=variants)
    fresh = blobs(600, 2, noise=0.7)[1]
    assert widened.measured["accuracy"]["n"] == 600
    assert answered(fit(rows, states), fresh + 6 * AXES[11]) < 0.7
    assert answered(widened, fresh + 6 * AXES[11]) > 0.85
    assert answered(widened, fresh - 3 * AXES[np.arange(600) % 3]) < 0.3


def test_near_misses_turn_their_topic_away_and_cost_no_recall():
    def fitted(seed, count):
        (rows, states, _), (near, near_states, _) = blobs(600, seed, 0.7), blobs(count, 9, 0.7)
        both = np.vstack([states, near_states + 2.5 * AXES[7]])
        return fit(rows, both, Declining(400, share=0.05), near_misses=near)

    warned = [fitted(seed, 90) for seed in range(1, 5)]
    near, own = blobs(600, 14, noise=0.7)[1] + 2.5 * AXES[7], blobs(1500, 12, noise=0.7)[1]
    assert answered(warned[0], near) < answered(fitted(1, 0), near) - 0.25
    # A threshold is a quantile of 600 rows, so one fit alone is off by about 0.01.
    assert np.mean([answered(head, own) for head in warned]) == pytest.approx(0.955, abs=0.015)


def test_planted_wrong_labels_are_listed_and_no_others():
    rows, states, _ = blobs(300, 1, noise=0.5)
    for index in (7, 100, 250):
        rows[index] = replace(rows[index], response="c")
    listed = fit(rows, states).measured["mislabelled"]
    assert sorted((r["line"], r["given"], r["likelier"]) for r in listed) == [
        (line, "c", "b") for line in (8, 101, 251)
    ]


def test_random_labels_score_chance_though_each_prompt_is_there_twice():
    rows, states, _ = blobs(300, 1)
    labels = np.random.default_rng(5).choice([*"abc"], 300)
    rows = [replace(row, response=label) for row, label in zip(rows, labels, strict=True)]
    rows, states = rows + [replace(r, prompt=r.prompt + "!") for r in rows], np.vstack([states] * 2)
    assert fit(rows, states).measured["accuracy"]["rate"] < 0.42
    folds = np.arange(600) % 5
    assert cross_validate(Lesson(rows, Labelling.of(rows)), states, folds).mean() < 0.42


def test_as_many_labels_as_a_prompt_has():
    def tagged(sets, seed):
        rng = np.random.default_rng(seed)
        states = [3 * AXES[own].sum(0) + 0.4 * rng.normal(size=12) for own in sets]
        rows = [Row(f"{rng.random()}", "; ".join("abcd"[k] for k in own)) for own in sets]
        return rows, np.float32(states)

    fitted = fit(*tagged([[0], [1], [2], [3], [0, 1], [1, 2], [2, 3], [0, 2], [1, 2, 3]] * 30, 0))
    rows, fresh = tagged([[0, 2], [1], [1, 2, 3]] * 50, 1)
    chosen, confidence = pick(next(run(fitted, fresh)), several=True)
    right = (chosen == Labelling(tuple(fitted.settings["names"]), ";").targets(rows)).all(1)
    assert right.mean() > 0.95 and confidence.mean() == pytest.approx(right.mean(), abs=0.05)


def test_spelling_features_keep_their_stored_meaning():
    pieces = [" hi ", " h", "hi", "i ", " hi", "hi ", "hi\t!", " ! ", " !", "! "]
    found = spelling_features(["ＨI!"], 1000).indices.tolist()
    assert found == sorted(zlib.crc32(piece.encode()) % 1000 for piece in pieces)


def test_new_prompts_are_not_declined_for_having_codes_of_their_own():
    def coded(count, seed):
        rng, labels = np.random.default_rng(seed), np.arange(count) % 2
        codes = ("".join(rng.choice([*"qrstuvwxyz"], 9)) for _ in labels)
        rows = [Row(f"{c} {'ab'[n] * 4}", "ab"[n]) for c, n in zip(codes, labels, strict=True)]
        return rows, AXES[labels]

    fitted, (new, states) = fit(*coded(200, 0), Declining(400, share=0.05)), coded(1000, 1)
    _, similarity = run(fitted, states, [row.prompt for row in new])
    assert (similarity < fitted.settings["min_similarity"]).mean() < 0.15
