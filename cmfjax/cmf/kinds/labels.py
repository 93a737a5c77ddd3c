"""The `labels` record, which is cmfjax's own: a head that picks from a closed set of answers."""

from typing import Annotated

from pydantic import Field

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax.cmf import schema
from cmfjax.cmf.encoder import ENCODER, matrix_shapes
from cmfjax.cmf.kinds.kind import (
    PROOF,
    QUALITY,
    ROUTING,
    Contents,
    Entries,
    Kind,
    check_layers,
    check_version,
    require,
)

VERSION = 2
_Size = Annotated[int, Field(ge=1)]
Shapes = dict[str, tuple[int, ...]]


class _Common(Shape):
    names: Annotated[list[schema.Name], Field(min_length=2)]
    state_layers: Annotated[list[Annotated[int, Field(ge=ENCODER)]], Field(min_length=1)]
    prefix_ids: list[Count]
    buckets: _Size
    min_confidence: float
    min_similarity: float
    min_precision: float | None = None


class _FirstHead(_Common):
    rank: _Size
    examples: Count = 0
    near_misses: Count = 0


class _Head(_Common):
    separator: schema.Name | None
    examples: _Size
    near_misses: Count
    tuning_rank: Count
    by_passage: bool
    passage_similarity: float


def reads_encoder(skill: Json) -> bool:
    return ENCODER in (skill.get("labels") or {}).get("state_layers", ())


def head_shapes(head: Json, header: Json) -> Shapes:
    """Of the tensors that are the fields of its head."""
    labels, buckets = len(head["names"]), head["buckets"]
    width = header["arch"]["hidden_size"] * len(head["state_layers"])
    if ENCODER in head["state_layers"]:
        width = header["encoder"]["hidden"] * (2 if head.get("tuning_rank") else 1)
    shapes: Shapes = dict.fromkeys(("centre", "scales", "allowance"), (width,))
    shapes |= {"rarity": (buckets,), "lexicon": (buckets, labels)}
    if head["version"] == 1:
        shapes |= {n: (head[n], width) for n in ("examples", "near_misses") if head.get(n)}
        basis = {"basis": (head["rank"], width), "gains": (head["rank"],)}
        return shapes | basis | {"means": (labels, width), "mix": (3,)}
    known = head["examples"] + head["near_misses"]
    scalars = {"sharpness": (1,), "calibration": (3,), "blend": (2,)}
    return shapes | scalars | {"examples": (known, width), "weights": (known, labels)}


def other_shapes(head: Json, header: Json) -> Shapes:
    """Of the rule for passages, and of the factors that tune the encoder."""
    shapes: Shapes = (
        {"asking": (header["encoder"]["hidden"] + 1,)} if head.get("by_passage") else {}
    )
    rank = head.get("tuning_rank", 0)
    for layer in range(header["encoder"]["layers"] if rank else 0):
        for name, (rows, columns) in matrix_shapes(header["encoder"]).items():
            shapes[f"tuning.{layer}.{name}.a"] = columns, rank
            shapes[f"tuning.{layer}.{name}.b"] = rank, rows
    return shapes


def _check(contents: Contents, skill: Json, tensors: Entries, earlier: list[Json]) -> None:
    head, header = skill["labels"], contents.header
    check_version(head, "labels", f"skill {skill['id']!r}", VERSION)
    check(_FirstHead if head["version"] == 1 else _Head, head, "labels")
    check_layers(contents, skill, has_layers=False)
    require(len(set(head["names"])) == len(head["names"]), "it lists a label twice")
    depth = header["arch"]["num_layers"]
    require(max(head["state_layers"]) < depth, "it reads a layer that is out of range")
    if reads_encoder(skill) or head.get("tuning_rank") or head.get("by_passage"):
        alone = head["state_layers"] == [ENCODER]
        require(alone and header.get("encoder"), "it must read the file's encoder, and that alone")
    shapes = head_shapes(head, header) | other_shapes(head, header)
    wanted = {f"labels.{name}": ("f32", shape) for name, shape in shapes.items()}
    found = {leaf: (entry.dtype, entry.shape) for leaf, entry in tensors.items()}
    require(found == wanted, f"its tensors must be {wanted!s:.400}")


LABELS = Kind("labels", "labels", _check, PROOF + ROUTING + QUALITY, field_is_weights=True)
