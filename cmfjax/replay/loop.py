"""A replay check for any loop: record a digest of every leaf at every step, and verify later."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cmfjax._io.files import StrPath, read_json_object, write_json
from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import FormatError, InputError

__all__ = ["Digest", "Recorder", "Tape", "Verdict", "digest", "record", "verify"]

State = TypeVar("State")
_VERSION = 1
_LANE_SEEDS = (0x9E3779B9, 0x7F4A7C15)
_RERUNS = 2


@pytree
class Digest:
    leaves: tuple[str, ...] = field(metadata=STATIC)
    """Each leaf's path in the state."""
    words: jax.Array
    """uint32 `[leaves, 2]`, after the axis of steps if `lax.scan` stacked it."""


def digest(state: Any) -> Digest:
    """64 bits for each leaf of `state`. It is pure, so a step under `lax.scan` can return it."""
    return Digest(*_digest(state))


@dataclass(frozen=True)
class Tape:
    leaves: tuple[str, ...]
    """Each leaf's path in the state."""
    digests: np.ndarray
    """uint32 `[steps + 1, leaves, 2]`. Row k describes the state after k steps."""

    @property
    def steps(self) -> int:
        return len(self.digests) - 1

    @classmethod
    def of(cls, *digests: Digest) -> "Tape":
        """From the digest of the first state, then those after each step, single or stacked."""
        if not digests:
            raise InputError("a tape needs at least the digest of the first state")
        names, rows = digests[0].leaves, list[np.ndarray]()
        for part in digests:
            _check_leaves(names, part.leaves, len(rows))
            one = (len(names), 2)
            expect_shape("a digest", part.words, one, (None, *one), meaning="one run's steps")
            rows.extend(np.asarray(part.words).reshape(-1, *one))
        return cls(names, np.stack(rows))

    def save(self, path: StrPath) -> None:
        rows = [row.astype(">u4").tobytes().hex() for row in self.digests]
        write_json(path, {"version": _VERSION, "leaves": self.leaves, "digests": rows})

    @classmethod
    def load(cls, path: StrPath) -> "Tape":
        stored = read_json_object(path)
        if stored.get("version") != _VERSION:
            raise FormatError(f"{path} has tape version {stored.get('version')}, not {_VERSION}")
        rows = []
        try:
            leaves = tuple(map(str, stored["leaves"]))
            for text in stored["digests"]:
                rows.append(np.frombuffer(bytes.fromhex(text), ">u4").reshape(len(leaves), 2))
            return cls(leaves, np.stack(rows).astype(np.uint32))
        except (KeyError, TypeError, ValueError):
            raise FormatError(f"{path} is damaged at the digests of step {len(rows)}") from None


@dataclass(frozen=True)
class Verdict:
    status: Literal["verified", "diverged", "inconclusive"]
    step: int
    """The first step after which the state differs, or else the last one checked."""
    leaves: tuple[str, ...] = ()
    """Those that differ from the tape, or for `inconclusive`, between two runs of the step."""

    @property
    def leaf(self) -> str | None:
        return self.leaves[0] if self.leaves else None

    def __str__(self) -> str:
        if self.status == "verified":
            return f"verified: every digest matches, up to step {self.step}"
        others = f" and {len(self.leaves) - 1} more" if len(self.leaves) > 1 else ""
        against = "the recording" if self.status == "diverged" else "itself when run again"
        return f"{self.status}: step {self.step} differs from {against}, in {self.leaf}{others}"


class Recorder:
    """For a loop that you drive: `add` the first state, then the state after each step.

    To continue after a restart, pass the earlier tape and the step that the loop resumes from.
    """

    def __init__(self, earlier: Tape | None = None, step: int | None = None) -> None:
        self._leaves: tuple[str, ...] | None = None
        self._rows: list[Any] = []
        if earlier is not None:
            last = _check_start(earlier, earlier.steps if step is None else step)
            self._leaves, self._rows = earlier.leaves, list(earlier.digests[: last + 1])

    def add(self, state: Any) -> None:
        """Queues the digest on the device, and does not wait for it."""
        names, digests = _digest(state)
        self._leaves = self._leaves or names
        _check_leaves(self._leaves, names, len(self._rows))
        self._rows.append(digests)

    def tape(self) -> Tape:
        if self._leaves is None:
            raise InputError("nothing has been recorded; call add with the first state")
        return Tape(self._leaves, np.stack(jax.device_get(self._rows)))


def record(
    step: Callable[[State, Any], Any],
    state: State,
    batches: Iterable[Any],
    *,
    on_metrics: Callable[[Any], object] | None = None,
) -> tuple[State, Tape]:
    """Run `state = step(state, batch)` over `batches`. Returns the last state and the tape.

    The step may return `(state, metrics)`. The metrics go to `on_metrics`, and not on the tape.
    """
    recorder, names = Recorder(), _names(state)
    recorder.add(state)
    for batch in batches:
        state, *metrics = _parts(step(state, batch), names)
        if metrics and on_metrics is not None:
            on_metrics(metrics[0] if len(metrics) == 1 else tuple(metrics))
        recorder.add(state)
    return state, recorder.tape()


def verify(
    step: Callable[[State, Any], Any],
    state: State,
    batches: Iterable[Any],
    tape: Tape,
    start: int = 0,
    ignore: Collection[str] = (),
) -> Verdict:
    """Run the loop again from `state`, the state after `start` steps, with the batches after it.

    A step that differs from the tape is run twice more. If it differs from itself, the tape
    cannot show whether anything changed, and the verdict is inconclusive. Leaves whose paths are
    in `ignore` are not compared.
    """

    def digests_of(state: State, number: int) -> np.ndarray:
        names, digests = _digest(state)
        _check_leaves(tape.leaves, names, number)
        return np.asarray(digests)

    def differing(a: np.ndarray, b: np.ndarray) -> tuple[str, ...]:
        names = (tape.leaves[leaf] for leaf in np.flatnonzero((a != b).any(axis=1)))
        return tuple(name for name in names if name not in ignore)

    def run(state: State, batch: Any) -> State:
        # The step gets copies, since it may donate or overwrite its arguments.
        return _parts(step(*copy_arrays((state, batch))), tape.leaves)[0]

    if leaves := differing(digests_of(state, start), tape.digests[_check_start(tape, start)]):
        return Verdict("diverged", start, leaves)
    number = start
    for number, batch in zip(range(start + 1, tape.steps + 1), batches, strict=False):
        after = run(state, batch)
        digests = digests_of(after, number)
        if leaves := differing(digests, tape.digests[number]):
            for _ in range(_RERUNS):
                if unstable := differing(digests, digests_of(run(state, batch), number)):
                    return Verdict("inconclusive", number, unstable)
            return Verdict("diverged", number, leaves)
        state = after
    if number < tape.steps:
        raise InputError(f"the batches end at step {number}, and the tape has {tape.steps} steps")
    return Verdict("verified", number)


def _check_start(tape: Tape, step: int) -> int:
    if not 0 <= step <= tape.steps:
        raise InputError(f"the tape has steps 0 to {tape.steps}, and no step {step}")
    return step


def _check_leaves(expected: tuple[str, ...], found: tuple[str, ...], step: int) -> None:
    if expected != found:
        odd = ", ".join(sorted(set(expected) ^ set(found))) or "their order"
        raise InputError(f"the state at step {step} has other leaves than the tape: {odd}")


def copy_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array | np.ndarray) else x, tree)


def _names(state: Any) -> tuple[str, ...]:
    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    return tuple(jax.tree_util.keystr(p, simple=True, separator=".") or "state" for p in paths)


def _parts(result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    """The state, then any metrics. A state keeps its leaves' names, which tells the two apart."""
    with_metrics = isinstance(result, tuple) and result and _names(result) != names
    return tuple(result) if with_metrics and _names(result[0]) == names else (result,)


def _digest(state: Any) -> tuple[tuple[str, ...], jax.Array]:
    if not (names := _names(state)):
        raise InputError("the state has no leaves to record")
    leaves = [_on_device(*pair) for pair in zip(names, jax.tree.leaves(state), strict=True)]
    return names, _digest_leaves(leaves)


def _on_device(name: str, leaf: Any) -> jax.Array | np.ndarray:
    if isinstance(leaf, jax.Array):
        return leaf
    host = np.asarray(leaf)
    if host.dtype.kind in "OSU":
        raise InputError(f"the leaf {name} is a {type(leaf).__name__}, not an array or a number")
    # Without x64, JAX would round a 64-bit value, and hide a change in its low bits.
    return np.ascontiguousarray(host).reshape(-1).view(np.uint32) if host.itemsize > 4 else host


def _words(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    elif jnp.iscomplexobj(leaf):
        leaf = jnp.stack([leaf.real, leaf.imag], axis=-1)
    if leaf.dtype.itemsize == 1:  # booleans and types of 8 bits or fewer, which float32 holds
        leaf = leaf.astype(jnp.float32)
    unsigned = jnp.uint16 if leaf.dtype.itemsize == 2 else jnp.uint32
    return lax.bitcast_convert_type(leaf, unsigned).astype(jnp.uint32).reshape(-1)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser. It is a bijection, so one changed word always changes the sum."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


@jax.jit
def _digest_leaves(leaves: list[jax.Array]) -> jax.Array:
    def lanes(words: jax.Array) -> jax.Array:
        # An integer sum is the same in any order, so neither device nor sharding affects it.
        position = jnp.arange(1, words.size + 1, dtype=jnp.uint32)
        mixed = [_mix(words ^ position * jnp.uint32(seed)) for seed in _LANE_SEEDS]
        return jnp.stack([lane.sum(dtype=jnp.uint32) for lane in mixed])

    return jnp.stack([lanes(_words(leaf)) for leaf in leaves])
