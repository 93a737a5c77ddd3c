"""One JSON value as its changes from another, so that a checkpoint costs only what changed.

A patch is `[value]` to replace, or an object of patches by key or index. `[]` removes a key.
"""

from typing import Any

from cmfjax.replay.values.comparison import ABSENT


def patch_between(old: Any, new: Any) -> Any:
    """`{}` if the two are the same, in type as well."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, old.get(key, ABSENT), item) for key, item in new.items()]
        patch: dict[str, Any] = {key: [] for key in old.keys() - new.keys()}
    elif isinstance(old, list) and isinstance(new, list) and len(old) <= len(new):
        longer = [*old, *[ABSENT] * (len(new) - len(old))]
        pairs, patch = list(zip(range(len(new)), longer, new, strict=True)), {}
    else:
        # By their text, since 0.0 equals -0.0.
        return {} if type(old) is type(new) and repr(old) == repr(new) else [new]
    changed = ((str(key), patch_between(a, b)) for key, a, b in pairs if a is not b)
    return patch | {key: inner for key, inner in changed if inner}


def patched(old: Any, patch: Any) -> Any:
    """What did not change is shared with `old`. Raises ValueError if the patch does not fit it."""
    match old, patch:
        case _, [value]:
            return value
        case dict(), dict():
            new = dict(old)
            for key, inner in patch.items():
                if inner == []:
                    new.pop(key, None)
                else:
                    new[key] = patched(old.get(key), inner)
            return new
        case list(), dict():
            items = list(old)
            for key, inner in patch.items():
                if not 0 <= (index := int(key)) <= len(items):
                    raise ValueError(f"there is no item {key} to change")
                items[index : index + 1] = [
                    patched(old[index] if index < len(old) else None, inner)
                ]
            return items
    raise ValueError("it does not fit the checkpoint before it")
