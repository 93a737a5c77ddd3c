import numpy as np

from cmfjax.routing import Router, decide
from cmfjax.routing.descriptors import Descriptor
from cmfjax.routing.search import Fixed, search
from cmfjax.routing.thresholds import Goal
from cmfjax.stats import upper95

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
        np.testing.assert_allclose(
            descriptor.basis @ descriptor.basis.T, np.eye(len(descriptor.basis)), atol=2e-3
        )

    base, skill = (Descriptor(x.mean(0), np.linalg.svd(x - x.mean(0))[2][:12]) for x in useful)
    generous = np.quantile(base.errors(in_scope) - skill.errors(in_scope), 0.1)
    assert (base.errors(general) - skill.errors(general) > generous).mean() > 0.1


def test_settings_that_the_user_fixes_are_kept():
    rng = np.random.default_rng(0)
    fit = search({0: [draw(rng, 200, 0), draw(rng, 200, 0.07)]}, Goal(), Fixed(3, 0.001, 0.2))
    assert (len(fit.descriptors[0].basis), fit.margin) == (3, 0.001)
    novel = np.asarray(fit.held_out.novelty)[fit.labels == 1] > fit.novelty_theta
    assert 0.17 < novel.mean() <= 0.2
