"""The bytes of a `dlm-new/training-view/v2` row."""

import enum
import struct
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cmfjax.errors import FormatError
from cmfjax.training.strict.fields import require_digests

_SCHEMA = b"dlm-new/training-view/v2".ljust(32, b"\0")
_HEADER = struct.Struct("<32s32s32s21Q")
_SLOT_BYTES = 84
IGNORED, ROOT, NO_NODE = -100, -1, -2
Array = TypeVar("Array")


class NodeKind(enum.IntEnum):
    PADDING = 0
    MASK = 2
    MEMORY = 4
    VISIBLE = 5


class Columns(NamedTuple, Generic[Array]):
    """The first seven are indexed by slot (storage order), the last four by node (execution)."""

    token_ids: Array
    mask_labels: Array
    mask_weights: Array
    ar_labels: Array
    retention_labels: Array
    branch_labels: Array
    branch_ids: Array
    source_slots: Array
    logical_positions: Array
    kinds: Array
    parents: Array


class Branch(NamedTuple):
    """Four slots, and the position in the text at which the answer starts."""

    tail_begin: int
    tail_end: int
    answer_begin: int
    answer_end: int
    answer_start: int


@dataclass(frozen=True, kw_only=True, eq=False)
class View:
    identity: bytes
    source_identity: bytes
    source_length: int
    block_size: int
    prefix_extent: int
    answer_start: int
    shared_context_end: int
    branches: tuple[Branch, ...]
    """None or three."""
    columns: Columns[np.ndarray]

    def __post_init__(self) -> None:
        require_digests(self, "identity", "source_identity")

    @property
    def window(self) -> int:
        return len(self.columns.token_ids)

    @property
    def geometry(self) -> tuple[int, ...]:
        length, block = self.source_length, self.block_size
        return self.window, length, block, self.prefix_extent, self.answer_start

    def to_bytes(self) -> bytes:
        body = np.zeros((), _body(self.window))
        for name, column in self.columns._asdict().items():
            body[name] = column
        branch_words = [word for branch in self.branches for word in branch] or [0] * 15
        words = (*self.geometry, self.shared_context_end, *branch_words)
        return _HEADER.pack(_SCHEMA, self.identity, self.source_identity, *words) + body.tobytes()


def _body(window: int) -> np.dtype:
    parts = [(n, "<f4" if n == "mask_weights" else "<i8", (window,)) for n in Columns._fields]
    return np.dtype([*parts[:3], ("alignment", "<u4", (window % 2,)), *parts[3:]])


def expect(holds: object, fault: str) -> None:
    if not holds:
        raise FormatError(f"the training view {fault}")


def _check_branches(view: View) -> None:
    context, begin = view.shared_context_end, 2 * view.source_length
    expect(context <= view.answer_start, "shares a context that runs past answer_start")
    expect(begin <= view.window, "has branches, and no room for two copies of its source")
    for index, branch in enumerate(view.branches):
        tail, answer = branch.tail_end - branch.tail_begin, branch.answer_end - branch.answer_begin
        rules = {
            f"does not begin at slot {begin}": branch.tail_begin == begin,
            "has an empty tail": tail > 0,
            "has an answer that does not follow its tail": branch.answer_begin == branch.tail_end,
            "has an empty answer": answer > 0,
            "ends beyond the window": branch.answer_end <= view.window,
            "misplaces its answer_start": branch.answer_start == context + tail,
        }
        for fault, holds in rules.items():
            expect(holds, f"is invalid: branch {index} {fault}")
        begin = branch.answer_end


def parse_view(data: bytes) -> View:
    """Read a row and check its layout. `validate_view` checks what its columns hold."""
    expect(len(data) >= _HEADER.size, f"has {len(data)} bytes, fewer than its header needs")
    schema, identity, source_identity, *words = _HEADER.unpack_from(data)
    expect(schema == _SCHEMA, "has another schema than dlm-new/training-view/v2")
    window, length, block_size, prefix_extent, answer_start, context = words[:6]
    expect(window, "has a window of 0")
    expect(length, "has an empty source")
    expect(block_size, "has a block_size of 0")
    expect(length <= window, f"has {length} source tokens in a window of {window}")
    expect(prefix_extent <= length, "has a prefix_extent beyond its source")
    expect(1 <= answer_start <= length, f"needs answer_start in 1..{length}, not {answer_start}")
    size = _HEADER.size + _SLOT_BYTES * window + 4 * (window % 2)
    expect(len(data) == size, f"has {len(data)} bytes, where its window needs {size}")
    expect(context or not any(words[6:]), "has branch geometry but no shared context")
    body = np.frombuffer(data, _body(window), offset=_HEADER.size)[0]
    expect(not body["alignment"].any(), "has alignment bytes that are not zero")
    view = View(
        identity=identity,
        source_identity=source_identity,
        source_length=length,
        block_size=block_size,
        prefix_extent=prefix_extent,
        answer_start=answer_start,
        shared_context_end=context,
        branches=tuple(Branch(*words[at : at + 5]) for at in (6, 11, 16) if context),
        columns=Columns(*(body[name].copy() for name in Columns._fields)),
    )
    if context:
        _check_branches(view)
    return view
