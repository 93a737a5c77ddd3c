"""Packing examples of different lengths into rows of one shape, with almost no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

IGNORED = -100
"""The label of a position that carries no loss. Padding is never told apart by its token id."""
_OPEN_ROWS, _MIN_WINDOW = 32, 128


@dataclass(frozen=True)
class Example:
    """Token ids. The loss covers the reply, its closing token included."""

    prompt: Sequence[int]
    reply: Sequence[int]

    @property
    def inputs(self) -> list[int]:
        return [*self.prompt, *self.reply[:-1]]


@dataclass(frozen=True)
class Packed:
    """`[rows, window]` inputs and `[rows, targets]` labels. Padding belongs to example -1."""

    tokens: np.ndarray
    positions: np.ndarray
    examples: np.ndarray
    slots: np.ndarray
    """The slots in the window whose outputs predict `labels`."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)


def window_for(examples: Sequence[Example]) -> int:
    longest = max(len(example.inputs) for example in examples)
    return max(longest + -longest % 32, _MIN_WINDOW)


def pack(examples: Sequence[Example], window: int) -> Packed:
    """First-fit packing. `window` must hold the longest example's inputs."""
    sizes = np.array([(len(e.inputs), len(e.reply)) for e in examples])
    # The vocabulary projection is paid for every label slot, so rows get about the average share.
    typical = 1.1 * window * sizes[:, 1].sum() / sizes[:, 0].sum()
    targets = min(max(int(sizes[:, 1].max()), int(np.ceil(typical))), window)
    rows: list[list[int]] = []
    room: list[np.ndarray] = []
    for index, size in enumerate(sizes):
        recent = range(max(len(rows) - _OPEN_ROWS, 0), len(rows))
        row = next((r for r in recent if (size <= room[r]).all()), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(np.array([window, targets]))
        rows[row].append(index)
        room[row] -= size

    def filled(width: int, value: int) -> np.ndarray:
        return np.full((len(rows), width), value, np.int32)

    packed = Packed(
        filled(window, 0), filled(window, 0), filled(window, -1), filled(targets, 0),
        filled(targets, IGNORED),
    )  # fmt: skip
    for row, members in enumerate(rows):
        start = first_label = 0
        for index in members:
            (length, count), example = sizes[index], examples[index]
            inputs, labels = slice(start, start + length), slice(first_label, first_label + count)
            packed.tokens[row, inputs] = example.inputs
            packed.positions[row, inputs] = np.arange(length)
            packed.examples[row, inputs] = index
            packed.slots[row, labels] = np.arange(inputs.stop - count, inputs.stop)
            packed.labels[row, labels] = example.reply
            start, first_label = inputs.stop, labels.stop
    return packed
