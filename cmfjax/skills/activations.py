"""Running the layers below a skill once per example, since training never changes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.model import Model, ModelConfig, paths
from cmfjax.model.forward import run_layers
from cmfjax.model.generation import prefill
from cmfjax.model.teacher_forcing import row_batches
from cmfjax.model.weights import Weights
from cmfjax.packing import Example, pack, packed_mask
from cmfjax.progress import Progress, silent


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """What enters the skill's layers: `hidden` `[rows, window, H]`, laid out as in `Packed`."""

    hidden: jax.Array
    positions: jax.Array
    examples: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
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


def freeze(
    backbone: Model,
    examples: Sequence[Example],
    window: int,
    first_layer: int,
    progress: Progress = silent,
) -> Frozen:
    packed = pack(examples, window)
    hidden = np.zeros((len(packed), window, backbone.config.hidden), np.float32)
    starts = np.argwhere((packed.positions == 0) & (packed.examples >= 0))
    place_of, done = {packed.examples[row, start]: (row, start) for row, start in starts}, 0
    for batch in paths.batches(
        {i: example.inputs for i, example in enumerate(examples)}, "batched"
    ):
        output = np.asarray(batch.rows.spread(prefill(backbone, batch, range(first_layer)).hidden))
        for index, length, values in zip(batch.indices, batch.lengths, output, strict=False):
            row, start = place_of[index]
            hidden[row, start : start + length] = values[:length]
        done += len(batch.indices)
        progress("Running the frozen layers", done, len(examples))
    inputs = Inputs(*map(jnp.asarray, (hidden, packed.positions, packed.examples)))
    return Frozen(inputs, jnp.asarray(packed.slots), jnp.asarray(packed.labels))


def top_layers(config: ModelConfig, first_layer: int, weights: Weights, rows: Inputs) -> jax.Array:
    """The last layer's output `[rows, window, H]`, continuing from `first_layer`."""
    mask, layers = packed_mask(rows.examples, rows.positions), range(first_layer, config.layers)
    return run_layers(config, weights, rows.hidden, rows.positions, mask, layers=layers).hidden


def backbone_output(backbone: Model, first_layer: int, frozen: Frozen) -> jax.Array:
    """The backbone's last hidden state `[rows, targets, H]` at every labelled position."""
    config, outputs = backbone.config, []
    for rows in row_batches(*frozen.inputs.positions.shape):
        batch = frozen.take(rows)
        outputs.append(
            batch.at_labels(top_layers(config, first_layer, backbone.weights, batch.inputs))
        )
    return jnp.asarray(np.concatenate(outputs)[: len(frozen)])
