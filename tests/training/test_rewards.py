"""The examples that learn from samples, on the tiny model."""

from dataclasses import replace

import jax
import optax
import pytest

from cmfjax import model
from cmfjax.data import Row
from cmfjax.routing import Lanes
from cmfjax.skills import Draft
from cmfjax.training import guarded
from tests.support import tiny
from tools.examples import dpo, grpo, own_skill, strict_policy


@pytest.fixture(scope="module")
def guesser(genome, tmp_path_factory):
    """A backbone that gives either label by chance, since rewards teach only what is sampled."""
    rows = [Row(tiny.parcel(number), label) for number in range(16) for label in "ns"]
    rows += [Row(text, "Yes.") for text in strict_policy.ANCHORS]
    draft = Draft.of(genome, rows)
    (tokens, labels), loaded, adam = draft.encode(rows), draft.backbone, optax.adam(2e-3)

    def loss(weights):
        return -model.token_log_probs(loaded.config, weights, tokens, labels).mean()

    def step(_, carry):
        updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    weights = jax.lax.fori_loop(0, 40, step, (loaded.weights, adam.init(loaded.weights)))[0]
    path = tmp_path_factory.mktemp("guesser") / "guesser.cmf"
    model.save(replace(loaded, weights=weights), path, like=genome)
    return path


@pytest.mark.parametrize("example", [dpo, grpo])
def test_sampling_and_training_end_in_an_active_skill(
    guesser, lesson, tmp_path, monkeypatch, example
):
    monkeypatch.setattr(example, "OPTIMIZER", guarded(optax.adam(1e-3)))
    files = (lesson[name] for name in ("examples", "gate_examples", "general", "general_gate"))
    own_skill.main(guesser, tmp_path / "mine.cmf", *files, train=example.train)
    replies = Lanes(tmp_path / "mine.cmf").run([tiny.parcel(502), tiny.parcel(503), "Hi"], 4)
    assert [reply.text for reply in replies[:2]] == ["n", "s"] and not replies[2].decision.skill


def test_the_policy_terms_raise_the_return(guesser, lesson, monkeypatch):
    for name, value in {"LAYERS": None, "OPTIMIZER": optax.adam(1e-3)}.items():
        monkeypatch.setattr(strict_policy, name, value)
    first, *_, last = strict_policy.main(guesser, lesson["examples"])
    assert last > first + 0.2
