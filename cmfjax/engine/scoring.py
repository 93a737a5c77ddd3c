"""Scoring given text: a reply's loss, perplexity, and agreement with another model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._io.files import Json
from cmfjax._numeric.stats import mean_interval
from cmfjax.engine.generation import generate
from cmfjax.engine.reading import read
from cmfjax.engine.shapes import Shapes
from cmfjax.errors import InputError
from cmfjax.model.loading import Model
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import check_prompts, readout
from cmfjax.model.nn.weights import Weights
from cmfjax.model.packing import Example


@dataclass(frozen=True)
class ReplyScores:
    """One value for each example."""

    loss: np.ndarray
    """Mean negative log-likelihood of the reply's tokens."""
    predicted: np.ndarray
    """How many of the reply's tokens were the model's top token."""
    tokens: np.ndarray


def score_replies(model: Model, examples: Sequence[Example]) -> ReplyScores:
    config, head = model.config, replace(model.weights, layers=())
    loss, predicted = np.zeros(len(examples)), np.zeros(len(examples), int)
    for owners, states, labels in _reply_tokens(model, examples):
        nll, hit = config.layout.fetch(_score_tokens(config, head, states, labels))
        np.add.at(loss, owners, nll[: len(owners)])
        np.add.at(predicted, owners, hit[: len(owners)])
    tokens = np.array([len(example.reply) for example in examples])
    return ReplyScores(loss / tokens, predicted, tokens)


def _reply_tokens(
    model: Model, examples: Sequence[Example]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """In blocks of one size: each reply token's example, the state before it, and its id."""
    shapes, last = Shapes.of(0, devices=model.config.layout.count), model.config.layers - 1
    size, held = shapes.groups * shapes.group_tokens, list[tuple[int, np.ndarray, int]]()

    def block(
        tokens: list[tuple[int, np.ndarray, int]],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        owners, states, labels = map(np.array, zip(*(tokens * size)[:size], strict=True))
        return owners[: len(tokens)], states, labels.astype(np.int32)

    starts = [len(example.prompt) - 1 for example in examples]
    for index, found in read(model, [example.inputs for example in examples], [last], starts):
        held += [(index, *pair) for pair in zip(found[last], examples[index].reply, strict=True)]
        while len(held) >= size:
            yield block(held[:size])
            del held[:size]
    if held:
        yield block(held)


@partial(jax.jit, static_argnums=0)
def _score_tokens(
    config: ModelConfig, head: Weights, states: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    logits = readout(config, head, states)
    chosen = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return jax.nn.logsumexp(logits, 1) - chosen, logits.argmax(1) == labels


def perplexity(model: Model, text: str, tokens: int = 1024, windows: int | None = None) -> Json:
    """Perplexity over the first `tokens` tokens, or over evenly spaced `windows` of that length."""
    ids = model.frame.encode(text)
    if windows is None:
        spans = [model.frame.with_bos(ids)[:tokens]]
    else:
        stride = (len(ids) - tokens - 1) // windows
        if stride < 1:
            raise InputError(f"{windows} windows of {tokens} do not fit in {len(ids)} tokens")
        spans = [ids[n * stride :][:tokens] for n in range(windows)]
    if len(spans[0]) < 2:
        raise InputError("perplexity needs at least two tokens")
    check_prompts(model.config, spans)
    scores = score_replies(model, [Example(span[:1], span[1:]) for span in spans])
    loss = float(scores.loss.mean())
    return {"ppl": math.exp(min(loss, 709)), "loss": loss, "tokens": sum(map(len, spans))}


def agreement(
    backbone: Model,
    other: Model,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    generate: Callable[..., list[list[int]]] = generate,
) -> Json:
    """The share of the backbone's greedy reply tokens that are also the top token of `other`.

    Tokens of one reply are not independent, so the interval is taken over replies.
    """
    replies = generate(backbone, prompts, tokens)
    scores = score_replies(other, [Example(p, r) for p, r in zip(prompts, replies, strict=True)])
    rate = float(scores.predicted.sum() / scores.tokens.sum())
    spread = mean_interval((scores.predicted - rate * scores.tokens) / scores.tokens.mean())
    return {
        "rate": rate,
        "lower95": max(rate + spread["lower95"], 0.0),
        "upper95": min(rate + spread["upper95"], 1.0),
        "tokens": int(scores.tokens.sum()),
        "prompts": len(prompts),
    }
