"""The `labels` record, which is cmfjax's own: a head that picks one of a closed set of answers."""

from typing import Annotated

from pydantic import Field

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax.cmf import schema
from cmfjax.cmf.kinds.kind import (
    PROOF,
    QUALITY,
    ROUTING,
    Contents,
    Entries,
    Kind,
    check_layers,
    require,
)
from cmfjax.errors import UnsupportedError

VERSION = 1


class _Versioned(Shape):
    version: Count


class _Head(Shape):
    names: Annotated[list[schema.Name], Field(min_length=2)]
    state_layers: Annotated[list[Count], Field(min_length=1)]
    prefix_ids: list[Count]
    rank: Annotated[int, Field(ge=1)]
    buckets: Annotated[int, Field(ge=1)]
    min_confidence: float
    min_similarity: float
    min_precision: float | None = None
    examples: Count = 0
    near_misses: Count = 0


def tensor_shapes(head: Json, hidden: int) -> dict[str, tuple[int, ...]]:
    width, labels = hidden * len(head["state_layers"]), len(head["names"])
    remembered = {n: (head[n], width) for n in ("examples", "near_misses") if head.get(n)}
    return remembered | {
        "centre": (width,),
        "scales": (width,),
        "basis": (head["rank"], width),
        "gains": (head["rank"],),
        "means": (labels, width),
        "rarity": (head["buckets"],),
        "lexicon": (head["buckets"], labels),
        "mix": (3,),
        "allowance": (width,),
    }


def _check(contents: Contents, skill: Json, tensors: Entries, earlier: list[Json]) -> None:
    head, arch = skill["labels"], contents.header["arch"]
    check(_Versioned, head, "labels")
    if head["version"] != VERSION:
        raise UnsupportedError(
            f"skill {skill['id']!r} has labels version {head['version']}; upgrade cmfjax"
        )
    check(_Head, head, "labels")
    check_layers(contents, skill, has_layers=False)
    require(len(set(head["names"])) == len(head["names"]), "it lists a label twice")
    require(max(head["state_layers"]) < arch["num_layers"], "it reads a layer that is out of range")
    shapes = tensor_shapes(head, arch["hidden_size"])
    wanted = {f"labels.{name}": ("f32", shape) for name, shape in shapes.items()}
    found = {leaf: (entry.dtype, entry.shape) for leaf, entry in tensors.items()}
    require(found == wanted, f"its tensors must be {wanted}")


LABELS = Kind("labels", "labels", _check, PROOF + ROUTING + QUALITY, field_is_weights=True)
