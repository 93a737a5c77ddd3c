from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from cmfjax.engine.generation import greedy_logits
from cmfjax.engine.reading import read
from cmfjax.engine.scoring import score_replies
from cmfjax.errors import InputError
from cmfjax.model import Sampling, generate, load, stream
from cmfjax.model.packing import Example
from cmfjax.model.sampling import pick, row_keys
from tests.support import reference, tiny


def random_prompts(lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(3, tiny.VOCAB, length).tolist() for length in lengths]


def assert_independent_of_neighbours(model, prompts, checked, steps):
    together = dict(greedy_logits(model, prompts, steps))
    assert all(np.isfinite(logits).all() for logits in together.values())
    for index in checked:
        [(_, alone)] = greedy_logits(model, [prompts[index]], steps)
        assert alone.tobytes() == together[index].tobytes()


@pytest.mark.hub
def test_smollm2_logits_are_bit_identical_alone_and_in_any_batch(smollm2):
    assert_independent_of_neighbours(
        load(smollm2), random_prompts([17, 20, 19, 14] * 9), [0, 14, 33, 35], 2
    )


@pytest.mark.parametrize("rows", [None, 1, 3])
def test_cached_decoding_matches_float64_without_a_cache(model, rows):
    [prompt] = random_prompts([124])
    [reply] = generate(model, [prompt], 8, rows=rows)
    expected = reference.logits(tiny.random_tensors(), prompt + reply[:-1])[len(prompt) - 1 :]
    assert reply == expected.argmax(1).tolist()
    [(_, logits)] = greedy_logits(model, [prompt], 7, rows)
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
        generate(model, [prompt], 9, sampling=sampling, key=jax.random.key(seed), rows=1)[0]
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
    # The same four tokens in a vocabulary that the shortlist holds, and in one that it does not.
    for others in (0, 96):
        logits = np.log(np.float32([0.1, 0.5, 0.1, 0.3] + [1e-20] * others))
        keys = row_keys(jax.random.key(0), np.arange(20_000))
        picks = pick(
            [sampling], keys, np.zeros(len(keys), np.int32), np.tile(logits, (len(keys), 1))
        )
        np.testing.assert_allclose(
            np.bincount(picks, minlength=4) / len(keys), expected, atol=0.015
        )


@pytest.mark.parametrize(
    "sampling", [Sampling(9.0, 70, 1.0), Sampling(1e-30, 0, 1.0), Sampling(3.0, 0, 0.1)]
)
def test_sampling_keeps_exactly_the_tokens_that_sorting_would(sampling):
    logits, keys = np.random.default_rng(0).normal(size=200), row_keys(None, np.arange(4000))
    order = np.argsort(-logits)[: sampling.top_k or None]
    shares = softmax(logits[order] / sampling.temperature)
    expected = order[(np.cumsum(shares) - shares < sampling.top_p) & (shares > 0)]
    rows = np.tile(np.float32(logits), (len(keys), 1))
    assert {*pick([sampling], keys, np.zeros(len(keys), np.int32), rows).tolist()} == {*expected}


def test_a_greedy_pick_is_the_first_of_the_largest():
    logits = np.float32([[1, 3, 3, 0], [-np.inf] * 4, [0, -1, np.inf, np.inf], [-4, -3, -2, -1]])
    assert pick([Sampling(0)], None, None, logits).tolist() == logits.argmax(1).tolist()


def test_the_repetition_penalty_covers_the_prompt_and_the_reply(model):
    [prompt], sampling = random_prompts([70]), Sampling(0, repetition_penalty=50)
    fed = [*prompt]
    for token in generate(model, [prompt], 12, sampling=sampling)[0]:
        logits = reference.logits(tiny.random_tensors(), fed)[-1]
        logits[fed] = np.where(logits[fed] > 0, logits[fed] / 50, logits[fed] * 50)
        assert token == logits.argmax()
        fed.append(token)
    assert fed[70:] != generate(model, [prompt], 12)[0]


def test_states_and_scores_match_float64_whatever_is_read_with_them(model):
    start, *tails = random_prompts([20, *[3, 70, 150] * 12])
    prompts, tensors = [start + tail for tail in tails], tiny.random_tensors()
    together = dict(read(model, prompts, [0, 2], [18] * len(prompts)))
    scores = score_replies(model, [Example(ids[:-3], ids[-3:]) for ids in prompts])
    for index in (0, 16, 35):
        [(_, alone)] = read(model, [prompts[index]], [2])
        assert alone[2][18:].tobytes() == together[index][2].tobytes()
        expected = reference.hidden_states(tensors, prompts[index])
        np.testing.assert_allclose(together[index][0], expected[0][18:], atol=1e-4)
        logs = log_softmax(reference.logits(tensors, prompts[index])[-4:-1], 1)
        assert scores.loss[index] == pytest.approx(
            -logs[range(3), prompts[index][-3:]].mean(), 1e-4
        )


def test_a_prompt_past_the_context_is_refused(model):
    with pytest.raises(InputError, match="limit is 512"):
        generate(model, random_prompts([510]), 8)
