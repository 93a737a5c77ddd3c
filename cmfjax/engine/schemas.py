"""Holding a reply to a JSON schema. The host says what is allowed, and the device picks."""

from functools import lru_cache
from typing import Any

import numpy as np

from cmfjax._io.files import Json
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.loading import Model


class Constraint:
    """One reply's progress through a schema."""

    def __init__(self, model: Model, schema: Json) -> None:
        try:
            from llguidance import LLMatcher
        except ImportError:
            message = "a JSON schema needs llguidance; install cmfjax[serve]"
            raise UnsupportedError(message) from None
        self._vocab, frame = model.config.vocab, model.frame
        tokenizer = _tokenizer(frame.tokenizer_json, self._vocab, frame.end_of_turn)
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(schema, defaults=spacing)
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        if self._matcher.is_error():
            raise InputError(f"the JSON schema cannot be used: {self._matcher.get_error():.200}")

    def allowed(self) -> np.ndarray:
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._vocab] != 0

    def consume(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise InputError(f"the JSON schema cannot be met: {self._matcher.get_error():.200}")


@lru_cache(2)
def _tokenizer(tokenizer_json: bytes, vocabulary: int, stop: int | None) -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer(tokenizer_json.decode(), n_vocab=vocabulary, eos_token=stop)
