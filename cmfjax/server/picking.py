"""Choosing a request's next token on the host, so that no client's setting compiles anything."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cmfjax.errors import InputError, UnsupportedError
from cmfjax.files import Json
from cmfjax.model import Model, Sampling


class Picker:
    def __init__(
        self, model: Model, sampling: Sampling, seed: int | None, schema: Json | None
    ) -> None:
        self.sampling, self._rng = (
            sampling,
            np.random.default_rng(None if seed is None else seed % 2**64),
        )
        self._matcher = None if schema is None else _matcher(model, schema)

    def __call__(self, logits: np.ndarray, seen: Sequence[int]) -> int:
        scores = logits.astype(np.float64)
        if penalty := self.sampling.repetition_penalty:
            repeated = scores[[*seen]]
            scores[[*seen]] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
            scores[allowed == 0] = -np.inf
        token = self._draw(scores)
        if self._matcher and not self._matcher.consume_token(token):
            raise InputError(f"the JSON schema cannot be met: {self._matcher.get_error():.200}")
        return token

    def _draw(self, scores: np.ndarray) -> int:
        sampling = self.sampling
        if sampling.temperature == 0:
            return int(scores.argmax())
        tokens = likeliest(scores, sampling.top_k or len(scores))
        shares = np.exp((scores[tokens] - scores[tokens[0]]) / sampling.temperature)
        shares[np.cumsum(shares) - shares >= sampling.top_p * shares.sum()] = 0
        return int(self._rng.choice(tokens, p=shares / shares.sum()))


def likeliest(scores: np.ndarray, count: int) -> np.ndarray:
    """The `count` best tokens, with ties to the lowest id. Sorting all would take milliseconds."""
    if not 0 < count < len(scores):
        return np.argsort(-scores, kind="stable")[:count] if count else np.zeros(0, int)
    near = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return near[np.argsort(-scores[near], kind="stable")[:count]]


def _matcher(model: Model, schema: Json) -> Any:
    try:
        from llguidance import LLMatcher
    except ImportError:
        raise UnsupportedError("a JSON schema needs llguidance; install cmfjax[serve]") from None
    tokenizer = _tokenizer(model.frame.tokenizer_json, model.config.vocab, model.frame.end_of_turn)
    spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    matcher = LLMatcher(
        tokenizer, LLMatcher.grammar_from_json_schema(schema, defaults=spacing), log_level=0
    )
    if matcher.is_error():
        raise InputError(f"the JSON schema cannot be used: {matcher.get_error():.200}")
    return matcher


@lru_cache(2)
def _tokenizer(tokenizer_json: bytes, vocabulary: int, stop: int | None) -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer(tokenizer_json.decode(), n_vocab=vocabulary, eos_token=stop)
