"""Saving a pytree of training state with Orbax, typed random keys included."""

from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.errors import FormatError, InputError
from cmfjax.files import StrPath

State = TypeVar("State")
_VERSION = 1


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _named_leaves(state: Any) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":") or "value": np.asarray(
            jax.random.key_data(leaf) if _is_key(leaf) else leaf
        )
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def save_checkpoint(folder: StrPath, state: Any) -> None:
    """Write `state` to the new folder `folder`, which appears only when complete."""
    import orbax.checkpoint as ocp  # takes a second to import

    if Path(folder).exists():
        raise InputError(f"{folder} already exists; give each checkpoint a folder of its own")
    stored = {name: leaf for name, leaf in _named_leaves(state).items() if leaf.size}
    with ocp.PyTreeCheckpointer(use_compression=False) as checkpointer:
        checkpointer.save(Path(folder).resolve(), {"version": _VERSION, "leaves": stored})


def restore_checkpoint(folder: StrPath, like: State) -> State:
    """Read what `save_checkpoint` wrote. `like` gives the structure, shapes and dtypes."""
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
    leaves = []
    for (name, wanted), template in zip(expected.items(), jax.tree.leaves(like), strict=True):
        found = stored["leaves"].get(name) if wanted.size else wanted
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            raise FormatError(f"{folder} has no {name} of {wanted.dtype}{list(wanted.shape)}")
        if _is_key(template):
            impl = jax.random.key_impl(template)
            leaves.append(jax.random.wrap_key_data(jnp.asarray(found), impl=impl))
        else:
            leaves.append(jnp.array(found))
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
