"""How both sides are timed. Each function waits for its result, and the first call is a warm-up."""

import time
from itertools import pairwise


def _timed(run, rounds):
    seconds = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:])


def prefill_rate(work, first_tokens):
    first, best = _timed(first_tokens, work.rounds)
    return {"tokens_a_second": work.prompts * work.prompt_tokens / best, "first_call": first}


def decoding_rate(work, sequences, decode):
    """`decode(count)` gives each sequence that many tokens. The first belongs to the prefill."""
    first, whole = _timed(lambda: decode(work.decoded), work.rounds)
    _, prefill = _timed(lambda: decode(1), work.rounds)
    rate = sequences * (work.decoded - 1) / (whole - prefill) if whole > prefill else None
    return {"tokens_a_second": rate, "first_call": first}


def training_rate(work, times):
    """`times` holds the start, and the end of the warm-up and of each round."""
    best = min(end - start for start, end in pairwise(times[1:]))
    tokens = work.steps_a_round * work.batch * work.example_tokens
    return {"tokens_a_second": tokens / best, "first_call": times[1] - times[0]}
