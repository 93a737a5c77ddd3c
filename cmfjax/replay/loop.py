"""A replay check for any loop: record a digest of every leaf at every step, and verify later.

Step 0 is the first state. A digest is 64 bits of a leaf's elements, and not of its shape: any one
changed word shows, but it is no defence against forgery. A Python number is the same state as its
array. Under `vmap`, make a tape for each run.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from cmfjax._io.files import StrPath, read_json_object, write_json
from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import FormatError, InputError
from cmfjax.replay.digests import Digest, digest, names_of, words_of

__all__ = ["Digest", "Recorder", "Tape", "Verdict", "digest", "record", "verify"]

State = TypeVar("State")
Names = tuple[str, ...]
_VERSION = 2
_RERUNS = 2


@dataclass(frozen=True, eq=False)
class Tape:
    leaves: tuple[str, ...]
    """Each leaf's path in the state."""
    digests: np.ndarray
    """uint32 `[steps + 1, leaves, 2]`. Row k describes the state after k steps."""
    version: int = _VERSION
    """Version 1 took a Python number as 64 bits, and so for another state than its array."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tape):
            return NotImplemented
        return self.leaves == other.leaves and np.array_equal(self.digests, other.digests)

    def __hash__(self) -> int:
        return hash((self.leaves, self.digests.tobytes()))

    def compare(self, other: "Tape", ignore: Collection[str] = ()) -> "Verdict":
        """The first step and the leaves at which two recordings differ, or at which one ends."""
        names = _compared(self.leaves, other.leaves, ignore, 0)
        steps = min(self.steps, other.steps)
        ours, theirs = (_only(names, t.leaves, t.digests[: steps + 1]) for t in (self, other))
        for step in np.flatnonzero((ours != theirs).any((1, 2))).tolist():
            return Verdict("diverged", step, _differing(names, ours[step], theirs[step]))
        same = self.steps == other.steps
        return Verdict("verified", steps) if same else Verdict("diverged", steps + 1)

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
            _compared(names, part.leaves, (), len(rows))
            if np.ptp(np.asarray(part.run)):
                raise InputError(
                    "these digests are of several runs under vmap; make a tape for each run, "
                    "from jax.tree.map(lambda x: x[run], digests)"
                )
            one = (len(names), 2)
            expect_shape("a digest", part.words, one, (None, *one), meaning="one run's steps")
            rows.extend(np.asarray(part.words).reshape(-1, *one))
        return cls(names, np.stack(rows))

    def save(self, path: StrPath) -> None:
        rows = [row.astype(">u4").tobytes().hex() for row in self.digests]
        write_json(path, {"version": self.version, "leaves": self.leaves, "digests": rows})

    @classmethod
    def load(cls, path: StrPath) -> "Tape":
        stored = read_json_object(path)
        if (version := stored.get("version")) not in (1, _VERSION):
            raise FormatError(f"{path} has tape version {version}, not 1 or {_VERSION}")
        rows = []
        try:
            leaves = tuple(map(str, stored["leaves"]))
            for text in stored["digests"]:
                rows.append(np.frombuffer(bytes.fromhex(text), ">u4").reshape(len(leaves), 2))
            return cls(leaves, np.stack(rows).astype(np.uint32), version)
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
        if not self.leaves:
            return f"diverged: only one of the tapes has step {self.step}"
        others = f" and {len(self.leaves) - 1} more" if len(self.leaves) > 1 else ""
        against = "the recording" if self.status == "diverged" else "itself when run again"
        return f"{self.status}: step {self.step} differs from {against}, in {self.leaf}{others}"


class Recorder:
    """For a loop that you drive: `add` the first state, then the state after each step.

    To continue after a restart, pass the earlier tape and the step that the loop resumes from.
    `ignore` names leaves that the state has gained since.
    """

    def __init__(
        self, earlier: Tape | None = None, step: int | None = None, ignore: Collection[str] = ()
    ) -> None:
        self._ignore = ignore
        self._leaves: tuple[str, ...] | None = None
        self._rows: list[Any] = []
        self._version = _VERSION if earlier is None else earlier.version
        if earlier is not None:
            last = _check_start(earlier, earlier.steps if step is None else step)
            self._leaves, self._rows = earlier.leaves, list(earlier.digests[: last + 1])

    def add(self, state: Any) -> None:
        """Queues the digest on the device, and does not wait for it."""
        names, digests = names_of(state), words_of(state, self._version == 1)
        self._leaves = self._leaves or names
        _compared(self._leaves, names, self._ignore, len(self._rows))
        self._rows.append(digests if names == self._leaves else _only(self._leaves, names, digests))

    def tape(self) -> Tape:
        if self._leaves is None:
            raise InputError("nothing has been recorded; call add with the first state")
        return Tape(self._leaves, np.stack(jax.device_get(self._rows)), self._version)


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
    recorder, names = Recorder(), names_of(state)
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
    in `ignore` are not compared, and need not be on the tape.
    """

    own = names_of(state)
    names = _compared(tape.leaves, own, ignore, start)
    recorded, differing = _only(names, tape.leaves, tape.digests), partial(_differing, names)

    def digests_of(state: State, number: int) -> np.ndarray:
        _compared(own, names_of(state), (), number)
        return _only(names, own, np.asarray(words_of(state, tape.version == 1)))

    def run(state: State, batch: Any) -> State:
        # The step gets copies, since it may donate or overwrite its arguments.
        return _parts(step(*copy_arrays((state, batch))), own)[0]

    if leaves := differing(digests_of(state, start), recorded[_check_start(tape, start)]):
        return Verdict("diverged", start, leaves)
    number = start
    for number, batch in zip(range(start + 1, tape.steps + 1), batches, strict=False):
        after = run(state, batch)
        digests = digests_of(after, number)
        if leaves := differing(digests, recorded[number]):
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


def _compared(expected: Names, found: Names, ignore: Collection[str], step: int) -> Names:
    """The leaves that both must have."""
    first, second = (tuple(n for n in names if n not in ignore) for names in (expected, found))
    if first != second:
        odd = ", ".join(sorted(set(first) ^ set(second))) or "their order"
        raise InputError(f"the state at step {step} has other leaves than the tape: {odd}")
    return first


def _only(wanted: Names, names: Names, digests: Any) -> Any:
    return digests[..., np.flatnonzero(np.isin(names, wanted)), :]


def _differing(names: Names, a: np.ndarray, b: np.ndarray) -> Names:
    return tuple(names[leaf] for leaf in np.flatnonzero((a != b).any(axis=1)))


def copy_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array | np.ndarray) else x, tree)


def _parts(result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    """The state, then any metrics. A state keeps its leaves' names, which tells the two apart."""
    with_metrics = isinstance(result, tuple) and result and names_of(result) != names
    return tuple(result) if with_metrics and names_of(result[0]) == names else (result,)
