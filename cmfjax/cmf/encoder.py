"""The sentence encoder that a file may hold, once, for its router and its label heads."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax.cmf import dtypes
from cmfjax.cmf.directory import Entry
from cmfjax.cmf.kinds.kind import check_version, require

VERSION, PREFIX, TOKENIZER = 1, "route.encoder.", "route.encoder.tokenizer"
ENCODER = -1
"""Stands for the encoder's output, wherever a layer of the backbone says where φ is read."""
MATRICES = ("q", "k", "v", "out", "up", "down")
DISTANCE_BUCKETS = 32
_Size = Annotated[int, Field(ge=1, lt=1 << 24)]


class _Settings(Shape):
    name: str
    layers: Annotated[int, Field(ge=1, le=1024)]
    heads: _Size
    hidden: _Size
    ffn_width: _Size
    vocab: _Size
    window: Annotated[int, Field(ge=4, le=8192)]
    eps: float
    pool: Literal["mean", "first"]
    marks: Annotated[list[Count], Field(min_length=2, max_length=2)]
    lowercase: bool
    distances: bool


def matrix_shapes(settings: Json) -> dict[str, tuple[int, int]]:
    """Of one layer, each `[out, in]`."""
    hidden, width = settings["hidden"], settings["ffn_width"]
    return dict.fromkeys(MATRICES, (hidden, hidden)) | {
        "up": (width, hidden),
        "down": (hidden, width),
    }


def tensor_shapes(settings: Json) -> dict[str, tuple[int, ...]]:
    hidden = settings["hidden"]
    layer = matrix_shapes(settings) | dict.fromkeys(("attention_norm", "ffn_norm"), (hidden,))
    modules = {"norm": (hidden,)} | {
        f"layers.{n}.{name}": shape
        for n in range(settings["layers"])
        for name, shape in layer.items()
    }
    shapes: dict[str, tuple[int, ...]] = {
        "words": (settings["vocab"], hidden),
        "positions": (settings["window"], hidden),
    }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    distances = {"distances": (DISTANCE_BUCKETS, settings["heads"])}
    return shapes | (distances if settings["distances"] else {})


def check_encoder(header: Json, entries: Mapping[str, Entry]) -> None:
    if (settings := header.get("encoder")) is None:
        return
    check_version(settings, "encoder", "its encoder", VERSION)
    check(_Settings, settings, "encoder")
    require(settings["hidden"] % settings["heads"] == 0, "the encoder's heads do not fit its width")
    require(max(settings["marks"]) < settings["vocab"], "the encoder's marks are not its tokens")
    require(TOKENIZER in entries, "the encoder has no tokenizer")
    for name, shape in tensor_shapes(settings).items():
        entry = entries.get(PREFIX + name)
        fits = entry and entry.shape == shape and entry.dtype in dtypes.FLOATS
        require(fits, f"the encoder's {name} must hold floats, in the shape {list(shape)}")


def router_layer(header: Json) -> int | None:
    """Where the file's router reads φ. None if it has no router."""
    if not (router := header.get("router")):
        return None
    return ENCODER if router["phi"]["pool"] == "encoder" else router["phi"]["layer"]


def phi_width(header: Json, layer: int | None) -> int:
    return 2 * header["encoder"]["hidden"] if layer == ENCODER else header["arch"]["hidden_size"]


def describe_layer(layer: int | None) -> str:
    return "the encoder" if layer == ENCODER else f"layer {layer}"
