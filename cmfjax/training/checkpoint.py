"""Saving a pytree of training state with Orbax, typed random keys included."""

from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._io.files import StrPath
from cmfjax.errors import FormatError, InputError
from cmfjax.training.extremes import upgraded_worst

State = TypeVar("State")
_VERSION = 3


def save_checkpoint(folder: StrPath, state: Any) -> None:
    """Write `state` to the new folder `folder`, which appears only when complete.

    Under `jax.distributed` every host calls this, with a folder that they share.
    """
    import orbax.checkpoint as ocp  # takes a second to import

    if Path(folder).exists():
        raise InputError(f"{folder} already exists; give each checkpoint a folder of its own")
    # Orbax writes what spans hosts in shards. It refuses one host's own arrays, and empty ones.
    leaves = {
        name: np.asarray(leaf) if getattr(leaf, "is_fully_addressable", True) else leaf
        for name, leaf in _named(jax.tree.map(_plain, state)).items()
        if np.size(leaf)
    }
    with ocp.PyTreeCheckpointer(use_compression=False) as checkpointer:
        checkpointer.save(Path(folder).resolve(), {"version": _VERSION, "leaves": leaves})


def restore_checkpoint(folder: StrPath, like: State) -> State:
    """Read what `save_checkpoint` wrote. `like` gives the structure, shapes and dtypes.

    It may come from `jax.eval_shape`. A leaf that has a sharding there gets the same one.
    """
    stored, expected = _read(folder), _named(like)
    for name in stored.keys() - expected.keys():
        raise FormatError(f"{folder} holds {name}, which this state does not have")
    leaves = [_restored(folder, name, stored.get(name), leaf) for name, leaf in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _read(folder: StrPath) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            path, on_host = Path(folder).resolve(), ocp.RestoreArgs(restore_type=np.ndarray)
            listed = checkpointer.metadata(path).item_metadata.tree
            stored = checkpointer.restore(
                path, restore_args=jax.tree.map(lambda _: on_host, listed)
            )
    except (OSError, ValueError, AttributeError) as error:
        raise FormatError(f"cannot read the checkpoint {folder}: {error}") from error
    if (version := stored.get("version")) not in range(1, _VERSION + 1):
        raise FormatError(f"{folder} has checkpoint version {version}, not 1 to {_VERSION}")
    return _upgraded(stored["leaves"], version)


def _upgraded(leaves: dict[str, np.ndarray], version: int) -> dict[str, np.ndarray]:
    """A guard's state is known by its fields, wherever it lies in the tree."""
    halves = [name.rpartition("gradient_peak") for name in leaves if version < _VERSION]
    for before, found, after in halves:
        worst, step = (f"{before}{field}{after}" for field in ("worst", "step"))
        if found and {worst, step} <= leaves.keys():
            leaves[f"{before}dropped{after}"] = np.zeros_like(leaves[step])
            leaves[worst] = upgraded_worst(leaves[worst]) if version == 1 else leaves[worst]
    return leaves


def _is_number_for(found: np.ndarray, template: Any, wanted: Any) -> bool:
    """A Python number, which has no width, becomes an array in a jitted step."""
    if found.shape or wanted.shape or found.dtype.kind != np.dtype(wanted.dtype).kind:
        return False
    fits = found.dtype.kind == "f" or found.astype(wanted.dtype) == found
    return not hasattr(template, "dtype") or (found.itemsize == 8 and bool(fits))


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _named(state: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _restored(folder: StrPath, name: str, found: Any, template: Any) -> jax.Array:
    wanted = template if hasattr(template, "dtype") else np.asarray(template)
    if _is_key(template):
        wanted = jax.eval_shape(jax.random.key_data, template)
    if not wanted.size:
        found = np.zeros(wanted.shape, wanted.dtype)
    if found is not None and _is_number_for(found, template, wanted):
        found = found.astype(getattr(template, "dtype", found.dtype))
    elif found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        raise FormatError(f"{folder} has no {name} of {wanted.dtype}{list(wanted.shape)}")
    if _is_key(template):
        found = jax.random.wrap_key_data(jnp.asarray(found), dtype=template.dtype)
    sharding = getattr(template, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `eval_shape` keeps only the names of the axes, which the mesh in use gives devices.
        sharding = None if jax.sharding.get_abstract_mesh().empty else sharding.spec  # type: ignore[union-attr]
    if sharding is None or not getattr(template, "committed", True):
        return jnp.array(found)
    if not getattr(sharding, "is_fully_addressable", True):
        # `device_put` would compare the hosts' copies, which refuses any NaN.
        return jax.jit(jnp.copy, out_shardings=sharding)(found)
    # A copy, since a CPU device would share the host's memory, which cannot be donated.
    return jnp.copy(jax.device_put(found, sharding))
