"""Named observation points inside jitted functions."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")
Tap: TypeAlias = Callable[[str, jax.Array], jax.Array]
Key: TypeAlias = tuple[int | None, str]
"""A layer, or None for the whole model, and a stage."""

_EVERY_STAGE = "every stage"
# Part of jit's cache key, so that a function compiled with no capture is never reused for one.
_wanted = jax.make_user_context(None)
_one_at_a_time = threading.RLock()


@dataclass
class Capture:
    """The values that passed through `tap`, in the order they were first computed."""

    layers: Collection[int] | None = None
    precision: str = "default"
    """JAX's default matmul precision when the capture began."""
    calls: dict[Key, list[np.ndarray]] = field(default_factory=dict)

    @property
    def values(self) -> dict[Key, np.ndarray]:
        """One array for each tap. If a tap ran more than once, its values are stacked."""
        return {key: v[0] if len(v) == 1 else _stack(v) for key, v in self.calls.items()}


def _stack(values: list[np.ndarray]) -> np.ndarray:
    if len({value.shape for value in values}) == 1:
        return np.stack(values)
    return np.concatenate([value.reshape(-1) for value in values])


_open: list[Capture] = []


def tap(stage: str, value: Tree, layer: int | jax.Array | None = None) -> Tree:
    """Return `value`, and record it if a `capture` wants `stage`.

    Names nest with `/`, and each leaf of a pytree is recorded as `stage/path`. Outside a capture it
    adds nothing to the compiled program. It works under `jit`, `scan`, `vmap`, `grad` and
    `checkpoint`, and `layer` may be a traced integer.
    """
    if (wanted := _wanted.value) is None:
        return value
    if layer is not None:
        chex.assert_shape(layer, ())
    for path, leaf in jax.tree.leaves_with_path(value):
        inner = jax.tree_util.keystr(path, simple=True, separator="/")
        name = f"{stage}/{inner}" if path else stage
        if wanted == _EVERY_STAGE or any(is_within(name, outer) for outer in wanted):
            _observe(name, leaf, layer)
    return value


def is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}/")


def _observe(stage: str, leaf: Any, layer: int | jax.Array | None) -> None:
    # `jax.checkpoint` runs a bare debug callback again in the backward pass, but runs any other
    # operation that has effects only once.
    @jax.custom_jvp
    def once(leaf: jax.Array, layer: jax.Array | None) -> None:
        jax.debug.callback(partial(_record, stage), leaf, layer, ordered=True)

    once.defjvp(lambda primals, _: (once(*primals), None))
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array) or isinstance(layer, jax.core.Tracer):
        once(jax.lax.stop_gradient(leaf), layer)
    else:
        # A host value stays on the host, where JAX cannot round it to 32 bits.
        jax.debug.callback(partial(_record, stage, np.array(leaf), layer), ordered=True)


def untapped(stage: str, value: jax.Array) -> jax.Array:
    """A `Tap` for code whose values are not stages of their own."""
    return value


def _record(stage: str, value: Any, traced_layer: int | jax.Array | None) -> None:
    layer = None if traced_layer is None else int(traced_layer)
    if _open and (layer is None or _open[-1].layers is None or layer in _open[-1].layers):
        _open[-1].calls.setdefault((layer, stage), []).append(np.array(value))


@contextmanager
def capture(
    stages: Collection[str] | None = None, layers: Collection[int] | None = None
) -> Iterator[Capture]:
    """Record the taps that run inside the block: all of them, or these `stages` and `layers`.

    A stage includes those nested in it. The result is complete once the block ends. Functions are
    compiled again for each set of stages.
    """
    names = [stages] if isinstance(stages, str) else stages
    captured = Capture(layers, str(jax.config.values["jax_default_matmul_precision"] or "default"))
    with _one_at_a_time, _wanted(_EVERY_STAGE if names is None else frozenset(names)):
        jax.effects_barrier()
        _open.append(captured)
        try:
            yield captured
            jax.effects_barrier()
        finally:
            _open.pop()
