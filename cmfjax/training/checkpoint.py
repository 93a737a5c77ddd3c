"""Saving a pytree of training state with Orbax, typed random keys included."""

from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax import hosts
from cmfjax.errors import FormatError, InputError
from cmfjax.files import StrPath

State = TypeVar("State")
_VERSION = 1


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _named_leaves(state: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _stored_form(leaf: Any) -> np.ndarray:
    return hosts.to_numpy(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def save_checkpoint(folder: StrPath, state: Any) -> None:
    """Write `state` to the new folder `folder`, which appears only when complete.

    Under `jax.distributed` every host calls this, with a folder that they share.
    """
    import orbax.checkpoint as ocp  # takes a second to import

    if Path(folder).exists():
        raise InputError(f"{folder} already exists; give each checkpoint a folder of its own")
    arrays = {name: _stored_form(leaf) for name, leaf in _named_leaves(state).items()}
    stored = {name: array for name, array in arrays.items() if array.size}
    with ocp.PyTreeCheckpointer(use_compression=False) as checkpointer:
        checkpointer.save(Path(folder).resolve(), {"version": _VERSION, "leaves": stored})


def restore_checkpoint(folder: StrPath, like: State) -> State:
    """Read what `save_checkpoint` wrote. `like` gives the structure, shapes and dtypes.

    It may come from `jax.eval_shape`. A leaf that has a sharding there gets the same one.
    """
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            stored = checkpointer.restore(Path(folder).resolve())
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read the checkpoint {folder}: {error}") from error
    if stored.get("version") != _VERSION:
        raise FormatError(
            f"{folder} has checkpoint version {stored.get('version')}, not {_VERSION}"
        )
    expected = _named_leaves(like)
    for name in stored["leaves"].keys() - expected.keys():
        raise FormatError(f"{folder} holds {name}, which this state does not have")
    leaves = [
        _restored(folder, name, stored["leaves"].get(name), template)
        for name, template in expected.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _restored(folder: StrPath, name: str, found: Any, template: Any) -> jax.Array:
    wanted = template if hasattr(template, "dtype") else np.asarray(template)
    if _is_key(template):
        wanted = jax.eval_shape(jax.random.key_data, template)
    if not wanted.size:
        found = np.zeros(wanted.shape, wanted.dtype)
    elif found is not None and name.split(":")[-1] == "worst" and wanted.dtype == np.uint32:
        # Release 0.1.0 stored the same bits of the guard's `worst` as floats.
        found = found.view(np.uint32) if found.dtype == np.float32 else found
    if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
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
