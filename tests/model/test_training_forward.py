"""What a training loop needs of the forward, against its plainest use."""

from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import model
from cmfjax.errors import InputError
from cmfjax.routing import Lanes, RoutedModel
from tests.support import reference, tiny

TOKENS = np.random.default_rng(0).integers(3, tiny.VOCAB, (2, 12), np.int32)
SEGMENTS = np.int32([[7] * 5 + [2] * 4 + [7] * 3, [0] * 12])
POSITIONS = np.int32([[*range(5), *range(4), *range(3)], [*range(12)]])
LABELS = np.where(np.arange(12) % 3, np.roll(TOKENS, -1, 1), -100)


@pytest.mark.parametrize(
    "how",
    [{"segment_ids": SEGMENTS}, {"positions": POSITIONS}, {"segment_ids": SEGMENTS, "remat": True}],
)
def test_packed_sequences_are_each_as_if_alone(genome, how):
    loaded, parts = model.load(genome), [*np.split(TOKENS[0], [5, 9]), TOKENS[1]]
    found = jax.jit(model.forward, static_argnames=("config", "remat"))(
        loaded.config, loaded.weights, TOKENS, **how
    )
    expected = np.concatenate([reference.logits(tiny.random_tensors(), part) for part in parts])
    np.testing.assert_allclose(found.reshape(24, -1), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen2-moe"])
def test_log_probabilities_and_every_gradient_in_chunks_and_blocks(
    shared, tmp_path, monkeypatch, family
):
    model.convert(shared / "hf" / family, tmp_path / "m.cmf", "f32")
    loaded = model.load(tmp_path / "m.cmf")
    config, tokens = loaded.config, TOKENS % loaded.config.vocab
    labels = np.minimum(LABELS, config.vocab - 1)
    monkeypatch.setattr("cmfjax.kernels.linear_entropy.usual_logits", lambda: 5 * config.vocab)
    monkeypatch.setattr("cmfjax.model.nn.forward._BLOCK", 5)

    def plain(weights):
        every = jax.nn.log_softmax(model.forward(config, weights, tokens))
        return jnp.take_along_axis(every, labels.clip(0)[..., None], -1)[..., 0].sum(
            where=labels >= 0
        )

    def lean(weights):
        return model.token_log_probs(config, weights, tokens, labels, remat=True).sum()

    theirs, ours = (jax.jit(jax.value_and_grad(f))(loaded.weights) for f in (plain, lean))
    chex.assert_trees_all_close(ours, theirs, atol=1e-3, rtol=1e-3)
    by_layers = jax.jit(jax.grad(lambda layers: lean(replace(loaded.weights, layers=layers))))
    chex.assert_trees_all_close(
        by_layers(loaded.weights.layers), theirs[1].layers, atol=1e-3, rtol=1e-3
    )


def test_remat_holds_one_layers_activations_however_deep(genome):
    loaded, tokens = model.load(genome), np.zeros((2, 256), np.int32)
    config = replace(loaded.config, kinds=loaded.config.kinds[:1] * 12)

    def scratch(remat):
        def loss(layer):
            weights = replace(loaded.weights, layers=(layer,) * 12)
            return model.token_log_probs(config, weights, tokens, tokens, remat=remat).sum()

        compiled = jax.jit(jax.grad(loss)).lower(loaded.weights.layers[0]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(True) < scratch(False) / 4


def test_hidden_states_can_be_taken_and_given_at_any_layer(genome):
    loaded = model.load(genome)
    states = partial(model.hidden_states, loaded.config, loaded.weights)
    upper = states(states(TOKENS, layers=range(1)), layers=range(1, loaded.config.layers))
    logits = model.readout(loaded.config, loaded.weights, upper)
    np.testing.assert_allclose(
        logits[1], reference.logits(tiny.random_tensors(), TOKENS[1]), atol=1e-4
    )
    for wrong, words in [
        ({"layers": range(99)}, "cannot run"),
        ({"segment_ids": SEGMENTS[:1]}, "segment_ids"),
    ]:
        with pytest.raises(InputError, match=words):
            states(TOKENS, **wrong)
    with pytest.raises(InputError, match="label 9999"):
        model.label_log_probs(loaded.config, loaded.weights, upper, np.full_like(TOKENS, 9999))


def test_two_loads_of_one_file_trace_once(taught, labelled):
    for load in (
        partial(model.load, taught.path, "parcels"),
        lambda: RoutedModel.of(Lanes(labelled.path)),
    ):
        chex.clear_trace_counter()
        first = jax.jit(chex.assert_max_traces(lambda tree: jax.tree.leaves(tree)[0], n=1))
        chex.assert_trees_all_equal(first(load()), first(load()))
    assert model.load(taught.path, frame="raw").frame != model.load(taught.path).frame
