"""Hiding a snapshot of an optimiser's state from `optax.tree_utils`, which would find two.

They search dictionaries and named tuples. A veil has the same leaves, under the same paths.
"""

from dataclasses import dataclass
from typing import Any

import jax
from jax.tree_util import GetAttrKey, keystr

from cmfjax._numeric.shapes import same_structure


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Veil:
    form: tuple[Any, tuple[GetAttrKey, ...]]
    children: tuple[Any, ...]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [*zip(self.form[1], self.children, strict=True)], self.form

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.children, self.form

    @classmethod
    def tree_unflatten(cls, form: Any, children: Any) -> "Veil":
        return cls(form, tuple(children))


def veiled(opt_state: Any, params: Any) -> Any:
    """Trees shaped like `params` stay as they are, for `tree_map_params`."""

    def stops(node: Any) -> bool:
        return isinstance(node, dict) or hasattr(node, "_fields")

    def veil(node: Any) -> Any:
        if not stops(node) or same_structure(node, params):
            return node
        found, form = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        keys = tuple(GetAttrKey(keystr(path, simple=True)) for path, _ in found)
        return Veil((form, keys), tuple(veiled(child, params) for _, child in found))

    return jax.tree.map(veil, opt_state, is_leaf=stops)


def unveiled(tree: Any) -> Any:
    def unveil(node: Any) -> Any:
        return node.form[0].unflatten(map(unveiled, node.children)) if is_veil(node) else node

    return jax.tree.map(unveil, tree, is_leaf=is_veil)


def is_veil(node: Any) -> bool:
    return isinstance(node, Veil)
