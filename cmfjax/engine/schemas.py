"""Holding a reply to a JSON schema. The host says what is allowed, and the device picks."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from cmfjax._io.files import Json
from cmfjax.data.conversations import Request
from cmfjax.errors import InputError
from cmfjax.model.chat.demands import NO_DEMANDS, Demands
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.grammar import reply_grammar
from cmfjax.model.chat.lark import Rules
from cmfjax.model.nn.config import ModelConfig

SCHEMA_TOKENS = 1024
"""The room that a reply gets by default under a learned schema, which bounds it anyway."""


class Speaker(Protocol):
    """A `Model`, whose weights a grammar has no use for."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def frame(self) -> Frame: ...


class Voice(NamedTuple):
    """A `Speaker` for which no weights were loaded."""

    config: ModelConfig
    frame: Frame


class Constraint:
    """One reply's progress through a grammar."""

    def __init__(self, model: Speaker, grammar: str) -> None:
        self._vocab = model.config.vocab
        self._matcher = LLMatcher(_tokenizer_of(model), grammar, log_level=0)
        if self._matcher.is_error():
            raise InputError(f"the JSON schema cannot be used: {self._matcher.get_error():.200}")

    @classmethod
    def of(
        cls, model: Speaker, request: Request, demands: Demands = NO_DEMANDS
    ) -> "Constraint | None":
        """To what was demanded, and to the schema that a skill learned. None if it is free."""
        grammar = reply_grammar(model.frame, request, demands, partial(_is_special, model))
        return cls(model, grammar) if grammar else None

    def allowed(self) -> np.ndarray:
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._vocab] != 0

    def consume(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise InputError(f"the JSON schema cannot be met: {self._matcher.get_error():.200}")


def first_that_fits(model: Speaker, schema: Json, texts: Iterable[str]) -> str | None:
    rules = Rules(model.frame.vocabulary, partial(_is_special, model))
    start = Constraint(model, rules.grammar(rules.schema(schema)))._matcher
    for text in texts:
        matcher = start.deep_copy()
        if (
            matcher.consume_tokens(_tokenizer_of(model).tokenize_str(text))
            and matcher.is_accepting()
        ):
            return text
    return None


def bytes_of(model: Speaker, token: int) -> bytes:
    """They may be part of a character."""
    return _tokenizer_of(model).decode_bytes([token])


def _is_special(model: Speaker, token: int) -> bool:
    return _tokenizer_of(model).is_special_token(token)


def _tokenizer_of(model: Speaker) -> LLTokenizer:
    return _tokenizer(model.frame.tokenizer_json, model.config.vocab, model.frame.end_of_turn)


@lru_cache(2)
def _tokenizer(tokenizer_json: bytes, vocabulary: int, stop: int | None) -> LLTokenizer:
    return LLTokenizer(tokenizer_json.decode(), n_vocab=vocabulary, eos_token=stop)
