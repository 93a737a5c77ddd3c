"""Summary figures of a model: perplexity on a text, and agreement with another model."""

import math
from collections.abc import Callable, Sequence

from cmfjax.errors import InputError
from cmfjax.files import Json
from cmfjax.model.decode.generation import generate
from cmfjax.model.decode.paths import check_prompts
from cmfjax.model.inspect.teacher_forcing import score_replies
from cmfjax.model.loading import Model
from cmfjax.packing import Example
from cmfjax.stats import mean_interval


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
