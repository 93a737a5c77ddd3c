"""Applying a file's task mask to loaded weights. The forward needs no knowledge of it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax import cmf
from cmfjax.cmf.masks import Mask, default_mask
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.model.linear.dense import Linear, Masked
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.weights import Ffn, Layer, Moe, Weights


def choose_mask(file: cmf.CmfFile, task: str | None) -> Mask | None:
    """The mask named `task`; the catalog's default for None; no mask for `none`."""
    named = {mask.name: mask for mask in file.masks}
    if task is None:
        return default_mask(file.masks)
    if task not in named and task != "none":
        raise InputError(f"{file.path} has no mask {task!r}; choose {', '.join([*named, 'none'])}")
    return named.get(task)


def apply_mask(config: ModelConfig, weights: Weights, mask: Mask) -> Weights:
    if config.is_recurrent or config.stream != config.hidden:
        raise UnsupportedError("masks are not implemented for this model; pass --task none")
    bits = mask.bits()

    def masked(index: int, layer: Layer) -> Layer:
        # A layer that is switched off adds nothing through either branch.
        alive = bits["layers"][0, index]
        heads = np.repeat(bits["heads"][index] & alive, config.kinds[index].head_dim)
        attention = replace(layer.attention, out=_keep_inputs(layer.attention.out, heads))
        if isinstance(layer.ffn, Ffn):
            return replace(
                layer, attention=attention, ffn=_keep_neurons(layer.ffn, bits["ffn"][index] & alive)
            )
        moe = layer.ffn if alive else _silenced(layer.ffn)
        if "experts" in bits and alive:
            if not bits["experts"][index].any():
                raise FormatError(f"mask {mask.name!r} leaves layer {index} no expert")
            grown = len(jax.tree.leaves(moe.experts)[0]) - bits["experts"].shape[1]
            moe = replace(moe, admitted=jnp.asarray(np.pad(bits["experts"][index], (0, grown))))
        return replace(layer, attention=attention, ffn=moe)

    return replace(weights, layers=tuple(masked(*pair) for pair in enumerate(weights.layers)))


def _keep_inputs(linear: Linear, keep: np.ndarray) -> Linear:
    return linear if keep.all() else Masked(linear, jnp.asarray(keep))


def _keep_neurons(ffn: Ffn, keep: np.ndarray) -> Ffn:
    return replace(ffn, down=_keep_inputs(ffn.down, keep))


def _silenced(moe: Moe) -> Moe:
    experts = len(jax.tree.leaves(moe.experts)[0])
    shared = moe.shared and _keep_neurons(moe.shared, np.zeros(1, bool))
    return replace(
        moe, experts=_keep_neurons(moe.experts, np.zeros((experts, 1), bool)), shared=shared
    )
