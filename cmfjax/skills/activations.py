"""Running the layers below a skill once per example, since training never changes them."""

import math
import mmap
import tempfile
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._io.progress import Progress, silent
from cmfjax._numeric.pytrees import pytree
from cmfjax._numeric.streams import overlapped
from cmfjax.engine.reading import read
from cmfjax.errors import InputError
from cmfjax.model import Model, ModelConfig
from cmfjax.model.nn.forward import hidden_states
from cmfjax.model.nn.weights import Weights
from cmfjax.model.packing import Example, pack

SPILL_BYTES = 1 << 30
"""A set's activations beyond this size are kept in a temporary file."""
_BLOCK_BYTES = 1 << 24


@pytree
class Inputs:
    """What enters the skill's layers: `hidden` `[rows, window, stream]`, as in `Packed`."""

    hidden: jax.Array
    positions: jax.Array
    examples: jax.Array


@pytree
class Frozen:
    inputs: Inputs
    slots: jax.Array
    labels: jax.Array

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: jax.Array | np.ndarray) -> "Frozen":
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def at_labels(self, hidden: jax.Array) -> jax.Array:
        return jnp.take_along_axis(hidden, self.slots[..., None], axis=1)

    @property
    def flat_slots(self) -> jax.Array:
        """`[rows * targets]`: the labels' places among all the rows' tokens."""
        rows, window = self.inputs.positions.shape
        return (self.slots + window * jnp.arange(rows)[:, None]).reshape(-1)


def _mapped_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Page-aligned, so that a CPU device uses the memory in place. If large, a file backs it."""
    size = 4 * math.prod(shape)
    if size <= SPILL_BYTES:
        return np.frombuffer(mmap.mmap(-1, size), np.float32).reshape(shape)
    with tempfile.TemporaryFile() as file:
        try:
            # Written now, since a full disk under a mapping kills the process.
            for start in range(0, size, _BLOCK_BYTES):
                file.write(bytes(min(_BLOCK_BYTES, size - start)))
            file.flush()
        except OSError as error:
            raise InputError(
                f"{size / 1e9:.1f} GB of activations do not fit in {tempfile.gettempdir()} "
                f"({error.strerror}); set TMPDIR to a larger disk, or train for fewer steps"
            ) from None
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.float32).reshape(shape)


def freeze(
    backbone: Model,
    examples: Sequence[Example],
    window: int,
    first_layer: int,
    progress: Progress = silent,
) -> Frozen:
    packed = pack(examples, window)
    hidden = _mapped_zeros((len(packed), window, backbone.config.stream))
    starts = np.argwhere((packed.positions == 0) & (packed.examples >= 0))
    place_of = {packed.examples[row, start]: (row, start) for row, start in starts}

    below = first_layer - 1
    for done, (index, found) in enumerate(read(backbone, [e.inputs for e in examples], [below]), 1):
        row, start = place_of[index]
        hidden[row, start : start + len(found[below])] = found[below]
        progress("Running the frozen layers", done, len(examples))
    inputs = Inputs(*jax.device_put((hidden, packed.positions, packed.examples), may_alias=True))
    return Frozen(inputs, jnp.asarray(packed.slots), jnp.asarray(packed.labels))


def top_layers(
    config: ModelConfig,
    first_layer: int,
    weights: Weights,
    rows: Inputs,
    keep: jax.Array | None = None,
) -> jax.Array:
    """The last layer's output from `first_layer` on: `[rows, window, H]`, or `[len(keep), H]`."""
    layers = range(first_layer, config.layers)
    return hidden_states(
        config,
        weights,
        rows.hidden,
        rows.positions,
        segment_ids=rows.examples,
        layers=layers,
        keep=keep,
    )


def backbone_output(backbone: Model, first_layer: int, frozen: Frozen) -> jax.Array:
    """The backbone's last hidden state `[rows, targets, H]` at every labelled position."""

    def run(rows: np.ndarray) -> jax.Array:
        config, batch = backbone.config, frozen.take(rows)
        hidden = top_layers(config, first_layer, backbone.weights, batch.inputs, batch.flat_slots)
        return hidden.reshape(*batch.slots.shape, -1)

    outputs = list(overlapped(run, _row_batches(backbone.config, *frozen.inputs.positions.shape)))
    return jnp.asarray(np.concatenate(outputs)[: len(frozen)])


def _row_batches(config: ModelConfig, rows: int, window: int) -> list[np.ndarray]:
    """Row indices in batches of one size; the last batch repeats the last row."""
    tokens = 512 if jax.default_backend() == "cpu" else 2048
    size = max(tokens // window, 1) * config.layout.count
    return [np.minimum(np.arange(start, start + size), rows - 1) for start in range(0, rows, size)]
