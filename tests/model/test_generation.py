from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from cmfjax.errors import InputError
from cmfjax.model import Sampling, generate, load, stream
from cmfjax.model.decode import paths
from cmfjax.model.decode.generation import greedy_logits
from cmfjax.model.decode.sampling import pick
from tests.support import reference, tiny


@pytest.fixture(scope="module")
def model(genome):
    return load(genome)


def random_prompts(lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(3, tiny.VOCAB, length).tolist() for length in lengths]


def assert_independent_of_neighbours(model, prompts, checked, steps):
    together = dict(greedy_logits(model, prompts, steps))
    assert all(np.isfinite(logits).all() for logits in together.values())
    for index in checked:
        [(_, alone)] = greedy_logits(model, [prompts[index]], steps)
        assert alone.tobytes() == together[index].tobytes()


def test_logits_are_bit_identical_alone_and_in_any_batch(model):
    prompts = [*random_prompts([200] + [17, 20, 19, 10] * 12), model.frame.encode_prompt("hi")]
    assert_independent_of_neighbours(model, prompts, [0, 1, 23, 34, 47, 48, 49], steps=8)


def test_sharing_a_prefix_changes_no_bit(model):
    prefix, *tails = random_prompts([9, 5, 5, 12])
    prompts = [prefix + tail for tail in tails] + [prefix, prefix, prefix[:4]]
    [batch] = paths.batches(model.config, dict(enumerate(prompts)))
    assert batch.rows.members.max() + 1 == (9 + 5 + 5) + (9 + 12)
    assert_independent_of_neighbours(model, prompts, range(6), steps=8)


@pytest.mark.hub
def test_smollm2_logits_are_bit_identical_alone_and_in_any_batch(smollm2):
    assert_independent_of_neighbours(
        load(smollm2), random_prompts([17, 20, 19, 14] * 9), [0, 14, 33, 35], 2
    )


@pytest.mark.parametrize("path", ["batched", "single"])
def test_cached_decoding_matches_float64_without_a_cache(model, path):
    [prompt] = random_prompts([10])
    [reply] = generate(model, [prompt], 8, path=path)
    expected = reference.logits(tiny.random_tensors(), prompt + reply[:-1])[len(prompt) - 1 :]
    assert reply == expected.argmax(1).tolist()
    [(_, logits)] = greedy_logits(model, [prompt], 7, path)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_each_sequence_stops_at_its_own_stop_token(model):
    prompts = random_prompts([10, 10])
    free = generate(model, prompts, 8)
    stopping = replace(model, frame=SimpleNamespace(stop_ids=(free[0][2],)))
    assert generate(stopping, prompts, 8) == [free[0][:3], free[1]]
    assert list(stream(stopping, prompts[0], 8)) == free[0][:3]


def test_sampling_follows_its_key_and_streams_the_same_tokens(model):
    [prompt], sampling = random_prompts([10]), Sampling(temperature=2.0)
    first, second = (
        generate(model, [prompt], 9, sampling=sampling, key=jax.random.key(seed), path="single")[0]
        for seed in (0, 1)
    )
    assert first != second
    assert list(stream(model, prompt, 9, sampling=sampling, key=jax.random.key(0))) == first


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0, 0, 1.0), [0.1, 0.5, 0.1, 0.3]),
        (Sampling(1.0, 2, 1.0), [0, 0.625, 0, 0.375]),
        (Sampling(1.0, 0, 0.6), [0, 0.625, 0, 0.375]),
        (Sampling(0.5, 0, 1.0), np.array([1, 25, 1, 9]) / 36),
    ],
)
def test_sampled_frequencies(sampling, expected):
    logits, keys = (
        np.log(np.float32([0.1, 0.5, 0.1, 0.3])),
        jax.random.split(jax.random.key(0), 20_000),
    )
    picks = jax.vmap(lambda key: pick(sampling, key, logits))(keys)
    np.testing.assert_allclose(np.bincount(picks, minlength=4) / len(keys), expected, atol=0.015)


def test_buckets_are_few_and_fine():
    padded = {length: paths.padded_length(length) for length in range(1, 2049)}
    assert len(set(padded.values())) <= 32
    assert len({paths.prefill_shape(length, "batched") for length in padded}) <= 17
    assert all(length <= size <= max(1.25 * length, length + 3) for length, size in padded.items())


def test_a_prompt_past_the_context_is_refused(model):
    with pytest.raises(InputError, match="limit is 512"):
        generate(model, random_prompts([510]), 8)


def test_a_reused_cache_keeps_nothing_of_earlier_prompts(model):
    embedding = model.weights.embedding
    poisoned = replace(embedding, weight=embedding.weight.at[0].set(np.nan))
    weights = replace(model.weights, embedding=poisoned, head=model.weights.head or embedding)
    model, [prompt] = replace(model, weights=weights), random_prompts([5])
    found = dict(greedy_logits(model, [[0] * 12] * 70 + [prompt], 2))
    [(_, alone)] = greedy_logits(model, [prompt], 2)
    assert np.isnan(found[0]).all()
    assert np.isfinite(alone).all()
    assert found[70].tobytes() == alone.tobytes()
