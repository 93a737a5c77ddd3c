"""The whole request as a pure function: from token ids to φ, the decision and its lane's output."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax._numeric.shapes import expect_shape
from cmfjax.cmf.encoder import ENCODER
from cmfjax.cmf.kinds import kind_of
from cmfjax.errors import InputError
from cmfjax.model import Model
from cmfjax.model.chat.frame import Frame
from cmfjax.model.encoder.network import Encoder, embed
from cmfjax.model.padded import (
    Generated,
    Padded,
    check_padded,
    continue_padded,
    next_logits,
    run_padded,
)
from cmfjax.model.sampling import GREEDY, Sampling, check_request
from cmfjax.routing.decision import Router, Scores, decide
from cmfjax.routing.held import Held
from cmfjax.routing.lanes import Lanes
from cmfjax.routing.phi import span_mean

# Two texts with no token in common, so that what their prompts share is the frame.
_PROBES = ("Qq", "77")
_NO_TOKEN = -1


class Routed(NamedTuple):
    """Every array has a leading axis of prompts."""

    phi: jax.Array
    scores: Scores
    """`scores.target` is the router's choice, as an index into `RoutedModel.names`."""
    lane: jax.Array
    """The lane that runs, indexed alike. It is 0, the backbone, if the choice has no lane."""


# So that an exported function that returns these can be written to a file.
for _result in (Routed, Generated):
    jax.export.register_namedtuple_serialization(
        _result, serialized_name=f"cmfjax.{_result.__name__}"
    )
jax.export.register_pytree_node_serialization(
    Scores,
    serialized_name="cmfjax.Scores",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


@pytree
class _Lane:
    model: Model
    row: int = field(metadata=STATIC)
    before: tuple[int, ...] = field(metadata=STATIC)
    after: tuple[int, ...] = field(metadata=STATIC)
    held: Held | None = field(metadata=STATIC)

    @classmethod
    def of(cls, model: Model, row: int, schemas: bool = False) -> "_Lane":
        first, second = map(model.frame.encode_prompt, _PROBES)
        before, after = _shared(first, second), _shared(first[::-1], second[::-1])[::-1]
        held = Held.of(model, len(before), len(after)) if schemas else None
        return cls(model, row, before, after, held)


def _usual_length(length: int) -> int:
    """One of four sizes an octave, so that a caller's `jit` meets few shapes."""
    step = max(1 << max((length - 1).bit_length() - 3, 0), 4)
    return max(length + -length % step, 4)


def _shared(a: list[int], b: list[int]) -> tuple[int, ...]:
    return tuple(x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


@pytree
class RoutedModel:
    """A file's router and lanes as one pytree. Pass it to a jitted function as an argument.

    Its methods take `tokens` `[B, T]`, the ids of one user message in each row with no chat frame,
    and a `mask` that is true at the real ones. Each lane puts its own frame around them. If the
    router reads an encoder, `tokens` are `[B, 2, T]`: those ids, and then the encoder's.

    Every lane that some row takes runs on the whole batch, and under `vmap` all do. A table or a
    label skill shows in `scores.target` while the backbone runs; their answers, and conversations,
    need `Lanes`. `generate` holds a skill to its schema by asking the host, which `jax.export`
    cannot store, so for that pass `schemas=False` to `of`.
    """

    router: Router
    _lanes: tuple[_Lane, ...]
    names: tuple[str, ...] = field(metadata=STATIC)
    """`backbone`, then the skill of each of the router's rows."""
    _phi_layer: int = field(metadata=STATIC)
    _phi_prefix: tuple[int, ...] = field(metadata=STATIC)
    _encoder: Encoder | None = None
    _tokenise: Callable[[str], list[int]] | None = field(default=None, metadata=STATIC)

    @classmethod
    def of(cls, lanes: Lanes, *, schemas: bool = True) -> "RoutedModel":
        """Loads every lane that the router can choose, and shares the arrays of `lanes`.

        A record that changes no weights, such as a lookup table, is chosen as in `Lanes`, and the
        backbone runs in its place. `generate` holds a skill to the schema that it learned, by a
        callback to the host. `jax.export` cannot store that, and needs `schemas=False`.
        """
        policy = lanes.policy
        if policy.router is None:
            why = policy.obstacle or "it has only the legacy router"
            raise InputError(f"{lanes.file.path} cannot be routed on the device: {why}")
        loaded = [_Lane.of(lanes.lane(), 0)]
        for row, name in enumerate(policy.skills, 1):
            has_lane = kind_of(lanes.file.skill(name)).overlay is not None
            if (
                has_lane
                and name in policy.candidates
                and not lanes._context.objection(name, _PROBES[0])
            ):
                loaded.append(_Lane.of(lanes.lane(name), row, schemas))
        (layer, prefix), names = lanes.phi_source, ("backbone", *policy.skills)
        routed = cls(policy.router, tuple(loaded), names, layer, tuple(prefix))
        if layer != ENCODER:
            return routed
        reader = lanes.features.reader()
        return replace(routed, _encoder=reader.encoder, _tokenise=reader.words)

    @property
    def frame(self) -> Frame:
        """The backbone's, whose `decode` turns a reply's ids into text."""
        return self._lanes[0].model.frame

    def encode(
        self, texts: Sequence[str], length: int | None = None, *, exact: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """`tokens` and `mask` for `texts`, padded to `length`. It runs on the host.

        A template may trim a text, or share a token with it. With `exact`, such a text is refused,
        since `Lanes` would run other ids for it.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InputError("give a list of texts; for conversations, use Lanes")
        rows = [self.frame.encode_plain(text) for text in texts]
        for_encoder = [*map(self._tokenise, texts)] if self._tokenise else []
        longest = max(map(len, [*rows, *for_encoder]), default=0)
        if length is not None and length < longest:
            raise InputError(f"a text has {longest} tokens, which do not fit a length of {length}")
        tokens = np.zeros((len(rows), length or _usual_length(longest)), np.int32)
        for index, (text, ids) in enumerate(zip(texts, rows, strict=True)):
            tokens[index, : len(ids)] = ids
            for lane in self._lanes if exact else ():
                if [*lane.before, *ids, *lane.after] != lane.model.frame.encode_prompt(text):
                    raise InputError(
                        f"text {index + 1} has other tokens inside the chat frame than alone; "
                        "strip the white space around it, or pass exact=False"
                    )
        mask = np.arange(tokens.shape[1])[None] < np.array([*map(len, rows)])[:, None]
        if self._encoder is None:
            return tokens, mask
        both = np.stack([tokens, np.full_like(tokens, _NO_TOKEN)], 1)
        for index, ids in enumerate(for_encoder):
            both[index, 1, : len(ids)] = ids
        return both, mask

    def route(self, tokens: ArrayLike, mask: ArrayLike) -> Routed:
        """The decision alone, which runs the encoder, or the backbone up to the router's layer."""
        return _route(self, *self._checked(tokens, mask, 0))

    def __call__(self, tokens: ArrayLike, mask: ArrayLike) -> tuple[Routed, jax.Array]:
        """The decision, and the logits `[B, V]` of each reply's first token on its own lane."""
        return _request(self, *self._checked(tokens, mask, 0))

    def generate(
        self,
        tokens: ArrayLike,
        mask: ArrayLike,
        max_tokens: int,
        *,
        sampling: Sampling = GREEDY,
        key: jax.Array | None = None,
    ) -> tuple[Routed, Generated]:
        """The decision, and each lane's replies. Row `i` draws from `fold_in(key, i)`."""
        check_request(max_tokens, sampling, key)
        return _generate(self, *self._checked(tokens, mask, max_tokens), max_tokens, sampling, key)

    def _checked(self, tokens: Any, mask: Any, new_tokens: int) -> tuple[jax.Array, jax.Array]:
        framing = max(len(lane.before) + len(lane.after) for lane in self._lanes)
        if self._encoder is None:
            expect_shape("tokens", tokens, (None, None), meaning="a row of ids for each prompt")
        else:
            meaning = "this router reads an encoder, so make them with `encode`"
            expect_shape("tokens", tokens, (None, 2, None), meaning=meaning)
        check_padded(self._lanes[0].model.config, _for_lanes(tokens), mask, framing + new_tokens)
        return tokens, mask


def _for_lanes(tokens: jax.Array) -> jax.Array:
    return tokens[:, 0] if jnp.ndim(tokens) == 3 else tokens


def _phi(routed: RoutedModel, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    if routed._encoder is not None:
        ids = tokens[:, 1]
        return embed(routed._encoder, jnp.maximum(ids, 0), (ids != _NO_TOKEN).sum(1, jnp.int32))
    backbone, prefix = routed._lanes[0].model, routed._phi_prefix
    batch, layers = Padded.of(tokens, mask, prefix), range(routed._phi_layer + 1)
    states = run_padded(backbone.config, backbone.weights, batch, layers).hidden
    mean = span_mean(states, len(prefix), batch.lengths)
    length = jnp.linalg.norm(mean, axis=1, keepdims=True)
    return mean / jnp.where(length == 0, 1, length)


@jax.jit
def _route(routed: RoutedModel, tokens: jax.Array, mask: jax.Array) -> Routed:
    phi = _phi(routed, tokens, mask)
    with routed._lanes[0].model.config.applied():
        scores = decide(routed.router, phi)
    has_lane = jnp.isin(scores.target, jnp.array([lane.row for lane in routed._lanes], jnp.int32))
    return Routed(phi, scores, jnp.where(has_lane, scores.target, 0))


def _on_lanes(
    routed: RoutedModel,
    tokens: jax.Array,
    mask: jax.Array,
    run: Callable[[_Lane, Padded], Any],
    blank: Any,
) -> tuple[Routed, Any]:
    """Each row's part of what `run` gives on its lane. A lane that no row takes is skipped."""

    def add(lane: _Lane, own: jax.Array, others: Any) -> Any:
        batch = Padded.of(_for_lanes(tokens), mask, lane.before, lane.after)
        found = run(lane, batch._replace(lengths=jnp.where(own, batch.lengths, 0)))
        return jax.tree.map(
            lambda new, old: jnp.where(jnp.expand_dims(own, range(1, new.ndim)), new, old),
            found,
            others,
        )

    decided, result = _route(routed, tokens, mask), blank
    for lane in routed._lanes:
        own = decided.lane == lane.row
        result = lax.cond(own.any(), partial(add, lane, own), lambda others: others, result)
    return decided, result


@jax.jit
def _request(routed: RoutedModel, tokens: jax.Array, mask: jax.Array) -> tuple[Routed, jax.Array]:
    def run(lane: _Lane, batch: Padded) -> jax.Array:
        return next_logits(lane.model.config, lane.model.weights, batch)[0]

    blank = jnp.zeros((tokens.shape[0], routed._lanes[0].model.config.vocab), jnp.float32)
    return _on_lanes(routed, tokens, mask, run, blank)


@partial(jax.jit, static_argnames=("max_tokens", "sampling"))
def _generate(
    routed: RoutedModel,
    tokens: jax.Array,
    mask: jax.Array,
    max_tokens: int,
    sampling: Sampling,
    key: jax.Array | None,
) -> tuple[Routed, Generated]:
    def run(lane: _Lane, batch: Padded) -> Generated:
        model, stops = lane.model, tuple(lane.model.frame.stop_ids)
        return continue_padded(
            model.config, model.weights, batch, max_tokens, sampling, key, stops, lane.held
        )

    zeros, rows = partial(jnp.zeros, dtype=jnp.int32), tokens.shape[0]
    return _on_lanes(routed, tokens, mask, run, Generated(zeros((rows, max_tokens)), zeros(rows)))
