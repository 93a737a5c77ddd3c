import numpy as np
import pytest

from cmfjax._numeric.stats import upper95
from cmfjax.routing import Router, decide
from cmfjax.routing.descriptors import Descriptor
from cmfjax.routing.fitting.classifier import Whitening, left_out_scores, train_machines
from cmfjax.routing.fitting.search import Fixed, search
from cmfjax.routing.fitting.separation import Separation
from cmfjax.routing.fitting.thresholds import Goal, best_handicaps, best_threshold, leads

SPREAD = np.r_[0, 0.01, np.full(46, 0.1)]


def draw(rng, count, offset):
    """Classes that differ along one quiet direction, amid loud noise that they share."""
    phi = rng.normal(size=(count, 48)) * SPREAD + np.r_[1, offset, np.zeros(46)]
    return (phi / np.linalg.norm(phi, axis=1, keepdims=True)).astype(np.float32)


def test_trained_descriptors_pass_g3_where_principal_subspaces_fail():
    rng = np.random.default_rng(0)
    useless, useful = ([draw(rng, 600, 0), draw(rng, 300, offset)] for offset in (0, 0.07))
    fit = search({0: useless, 1: useful}, Goal(), Fixed())
    assert fit.layer == 1
    general, in_scope = draw(rng, 1000, 0), draw(rng, 500, 0.07)
    router = Router.build(
        fit.descriptors, [False, True], fit.margin, fit.temperature, fit.novelty_theta
    )
    assert upper95(int(decide(router, general).target.sum()), 1000) <= 0.01
    assert decide(router, in_scope).target.mean() >= 0.95
    for descriptor in fit.descriptors:
        assert np.linalg.norm(descriptor.basis, 2) < 1, "some φ would have a negative error"

    base, skill = (Descriptor(x.mean(0), np.linalg.svd(x - x.mean(0))[2][:12]) for x in useful)
    generous = np.quantile(base.errors(in_scope) - skill.errors(in_scope), 0.1)
    assert (base.errors(general) - skill.errors(general) > generous).mean() > 0.1


def test_a_skill_near_general_prompts_does_not_cost_another_its_recall():
    rng, goal = np.random.default_rng(0), Goal()

    def sample():
        """One skill leads by 3, and one by 9, to which some general prompts lean."""
        labels = np.repeat([0, 1, 2], 1000)
        centres = np.array([[0, 3, 3], [0, -3, 3], [0, 3, -9]])[labels]
        centres[:100, 2] = -4
        return centres + rng.normal(size=centres.shape) * np.array([[0, 0.7, 0.7]]), labels

    (errors, labels), (unseen, _) = sample(), sample()

    def worst_error_rate(handicaps):
        margin, _ = best_threshold(goal, leads(errors + handicaps, labels), labels)
        taken = leads(unseen + handicaps, labels) > margin
        return (taken != (labels > 0)).reshape(3, -1).mean(1).max()

    assert worst_error_rate(best_handicaps(goal, errors, labels)) < 0.005
    assert worst_error_rate(0) > 0.05
    assert not best_handicaps(goal, errors[:2000, :2], labels[:2000]).any()


def test_settings_that_the_user_fixes_are_kept():
    rng = np.random.default_rng(0)
    fit = search({0: [draw(rng, 200, 0), draw(rng, 200, 0.07)]}, Goal(), Fixed(3, 0.001, 0.2))
    assert (len(fit.descriptors[0].basis), fit.margin) == (3, 0.001)
    novel = np.asarray(fit.held_out.novelty)[fit.labels == 1] > fit.novelty_theta
    assert 0.17 < novel.mean() <= 0.2


def test_many_classes_that_no_plane_separates():
    """Each class is two opposite clusters, so all have the same mean."""
    rng = np.random.default_rng(0)

    def cluster(axis, count):
        phi = rng.normal(0, 0.03, (count, 48)) + np.eye(48)[[0]]
        phi[:, axis] += rng.choice([-0.3, 0.3], count)
        return (phi / np.linalg.norm(phi, axis=1, keepdims=True)).astype(np.float32)

    fit = search({0: [cluster(1, 600), *(cluster(a, 60) for a in range(2, 14))]}, Goal(), Fixed())
    router = Router.build(
        fit.descriptors, [False] + [True] * 12, fit.margin, fit.temperature, fit.novelty_theta
    )
    target = decide(router, np.concatenate([cluster(axis, 50) for axis in range(1, 14)])).target
    assert (target == np.repeat(np.arange(13), 50)).mean() >= 0.98


def test_the_rank_follows_the_number_of_directions_that_separate_the_classes():
    """The classes share a mean, and each spreads wider along its own directions."""
    rng = np.random.default_rng(0)

    def found_rank(directions, width):
        spreads = np.full((2, 64), 0.02)
        spreads[0, 1 : 1 + directions] = spreads[1, 32 : 32 + directions] = width
        phi = rng.normal(size=(2, 1000, 64)) * spreads[:, None] + np.eye(64)[None, :1]
        phi /= np.linalg.norm(phi, axis=-1, keepdims=True)
        return len(search({0: list(phi)}, Goal(), Fixed()).descriptors[0].basis)

    assert found_rank(5, 0.2) == 8
    assert found_rank(30, 0.04) >= 32


@pytest.fixture(scope="module")
def trained():
    rng = np.random.default_rng(0)
    phi, labels = np.r_[draw(rng, 200, 0), draw(rng, 200, 0.03)], np.repeat([0, 1], 200)
    whitening = Whitening.of(phi, labels, 1.0)
    return whitening, whitening(phi), labels, train_machines(whitening(phi), labels, 8.0)


def test_descriptors_of_full_rank_reproduce_the_classifier(trained):
    whitening, inputs, _, machines = trained
    separation = Separation.of(machines, inputs, whitening, rank=47)
    scale, unseen = separation.largest_scale, draw(np.random.default_rng(1), 100, 0.02)
    handicaps = np.array([0.5 * scale, 0])
    base, skill = (d.errors(unseen) / scale for d in separation.descriptors(scale, handicaps))
    products = whitening(unseen).astype(np.float64) @ inputs[machines[1].support].T
    score = (1 + products + 8 * products**2) @ machines[1].coefficients
    np.testing.assert_allclose(base - skill, 2 * score + 0.5, atol=0.03)


def test_cutting_a_separation_down_equals_building_it_at_that_rank(trained):
    whitening, inputs, _, machines = trained
    full, small = (Separation.of(machines, inputs, whitening, rank) for rank in (47, 5))
    unseen = draw(np.random.default_rng(1), 100, 0.02)
    np.testing.assert_allclose(full.at_rank(5).scores(unseen), small.scores(unseen), atol=1e-4)
    assert np.abs(full.scores(unseen) - small.scores(unseen)).max() > 0.1


def test_left_out_scores_match_training_without_the_sample(trained):
    _, inputs, labels, (_, machine) = trained
    estimated = left_out_scores(machine, inputs, labels)
    for sample in machine.support[::60]:
        rest = np.arange(len(labels)) != sample
        without = train_machines(inputs[rest], labels[rest], 8.0)[1]
        actual = without.scores(np.r_[inputs[rest], inputs[[sample]]])[-1]
        assert abs(estimated[sample] - actual) < 0.1
    assert np.abs(estimated - machine.scores(inputs)).mean() > 0.5


def test_novelty_is_measured_from_the_errors_of_the_descriptors_that_are_stored():
    rng = np.random.default_rng(0)
    fit = search({0: [draw(rng, 600, 0), draw(rng, 300, 0.04)]}, Goal(), Fixed())
    for descriptor, offset in zip(fit.descriptors, (0, 0.04), strict=True):
        errors = descriptor.errors(draw(rng, 2000, offset)).astype(float)
        assert errors.mean() == pytest.approx(descriptor.err_mean, abs=0.2 * errors.std())
        assert errors.std() == pytest.approx(descriptor.err_std, rel=0.2)
