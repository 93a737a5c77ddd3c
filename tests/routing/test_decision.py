import numpy as np
import pytest
from scipy.special import expit, softmax

from cmfjax.model import load
from cmfjax.routing import Router, decide
from cmfjax.routing.decision import Outcome
from cmfjax.routing.descriptors import Descriptor
from cmfjax.routing.phi import compute_phi, phi_spec
from tests.support import reference, tiny
from tests.support.strictness import strict_dtypes  # noqa: F401

AXES = np.eye(4, dtype=np.float32)
CLASSES = [Descriptor(AXES[row], AXES[3:], 0.1, 0.1) for row in range(3)]


def test_scores_match_float64():
    rng = np.random.default_rng(0)
    classes = [
        Descriptor(rng.normal(0, 0.2, 16), np.linalg.qr(rng.normal(size=(16, rank)))[0].T, 1.0, 0.3)
        for rank in (1, 3, 2)
    ]
    phi = rng.normal(0, 0.25, (200, 16))
    scores = decide(Router.build(classes, [False, True, True], 0.05, 0.2, 0.45), phi)
    residuals = [phi - c.mean for c in classes]
    raw = np.stack(
        [
            np.square(r - r @ c.basis.T @ c.basis).sum(1)
            for r, c in zip(residuals, classes, strict=True)
        ],
        1,
    )
    unit, (first, second, _) = raw / np.square(phi).sum(1)[:, None], np.sort(raw).T
    gap, confidence = 1 / (1 + first) - 1 / (1 + second), softmax(-raw / 0.2, 1).max(1)
    novelty = 0.5 * expit((first - 1) / 0.3) + 0.25 / (1 + 8 * gap) + 0.25 * (1 - confidence)
    accepted = (novelty <= 0.45) & (unit.min(1) + 0.05 < unit[:, 0])
    np.testing.assert_allclose(scores.errors, unit, rtol=1e-5)
    np.testing.assert_allclose(scores.novelty, novelty, rtol=1e-5)
    np.testing.assert_array_equal(scores.target, np.where(accepted, raw.argmin(1), 0))
    assert 20 < accepted.sum() < 180


@pytest.mark.parametrize(
    ("phi", "settings", "outcome"),
    [
        (AXES[1], {}, Outcome.ACCEPTED),
        (AXES[1] * 0, {}, Outcome.DEGENERATE),
        (AXES[1] * np.nan, {}, Outcome.DEGENERATE),
        (AXES[1], {"routable": [False] * 3}, Outcome.NO_ROUTABLE_SKILL),
        (AXES[0] + AXES[1], {}, Outcome.BACKBONE_NEAREST),
        (AXES[1] + 1.1 * AXES[2], {}, Outcome.NOT_ROUTABLE),
        (AXES[1], {"novelty_theta": 0.1}, Outcome.NOVEL),
        (AXES[1], {"margin": 2.0}, Outcome.MARGIN_NOT_BEATEN),
    ],
)
def test_each_check_sends_the_request_to_the_backbone(phi, settings, outcome):
    defaults = {
        "routable": [False, True, False],
        "margin": 0.1,
        "temperature": 0.1,
        "novelty_theta": 0.9,
    }
    scores = decide(Router.build(CLASSES, **defaults | settings), phi[None])
    assert (scores.outcome[0], scores.target[0]) == (outcome, int(outcome == Outcome.ACCEPTED))


def test_phi_is_the_unit_mean_over_the_prompts_own_tokens(genome):
    model, text = load(genome), "Where is <|im_end|> used?"
    prefix = phi_spec(model.frame, 0)["prefix_ids"]
    phi = compute_phi(model, [text, ""], [0, 1], prefix)
    states = reference.hidden_states(tiny.random_tensors(), model.frame.encode_prompt(text))
    for layer in (0, 1):
        mean = states[layer][len(prefix) :][: len(model.frame.encode_plain(text))].mean(0)
        np.testing.assert_allclose(phi[layer], [mean / np.linalg.norm(mean), 0 * mean], atol=1e-5)
