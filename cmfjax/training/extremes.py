"""A guard's `worst`: the lowest utility and retention, then the highest drift and spike."""

import jax
import jax.numpy as jnp
import numpy as np

NOTHING_SEEN = np.array([2, 2, -1, -1], np.float32)
"""Each lies outside its measurement's range. NaN in a state would stop `jax_debug_nans`."""


def worsened(worst: jax.Array, seen: list[jax.Array]) -> jax.Array:
    """`seen` is NaN where this step measured nothing."""
    with jax.debug_nans(False):
        new = jnp.stack(seen)
        return jnp.concatenate([jnp.fmin(worst[:2], new[:2]), jnp.fmax(worst[2:], new[2:])])


def over_runs(worst: jax.Array) -> list[float]:
    """The worst of any run under `vmap`; NaN where none measured it."""
    runs = np.reshape(jax.device_get(worst), (-1, 4))
    found = np.concatenate([runs[:, :2].min(0), runs[:, 2:].max(0)])
    return np.where(found == NOTHING_SEEN, np.nan, found).tolist()


def upgraded_worst(stored: np.ndarray | jax.Array) -> np.ndarray:
    """Version 1 of the checkpoint held NaN until measured, as float32 or as its bits."""
    values = np.asarray(stored)
    values = values.view(np.float32) if values.dtype == np.uint32 else values
    return np.where(np.isnan(values), NOTHING_SEEN, values)
