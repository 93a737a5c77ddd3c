"""Mask catalogs, which switch neurons, heads and layers off per task, and their sparse index."""

import struct
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax._numeric.integers import ceil_div
from cmfjax.cmf import jsontext
from cmfjax.cmf.decode import Cursor
from cmfjax.errors import FormatError


class _Listed(Shape):
    task_id: Count
    name: str
    sparsity: float
    priority: Literal["Fallback", "Normal", "Primary"]
    blob_off: Count
    blob_len: Count
    has_expert_fields: bool = False


class _Catalog(Shape):
    masks: list[_Listed]


@dataclass(frozen=True)
class Mask:
    """One task's mask. Rows stay packed until `bits` is asked for them."""

    name: str
    priority: str
    rows: dict[str, tuple[np.ndarray, int]]

    def bits(self) -> dict[str, np.ndarray]:
        """True where active: `ffn`, `heads` and any `experts` by layer, and one row of `layers`."""
        return {
            part: np.unpackbits(packed, axis=1, count=width, bitorder="little").astype(bool)
            for part, (packed, width) in self.rows.items()
        }


def parse_masks(section: np.ndarray, arch: Json) -> tuple[Mask, ...]:
    if not len(section):
        return ()
    if len(section) < 8:
        raise FormatError("the masks section is truncated")
    count, json_length = struct.unpack_from("<II", section.data)
    catalog = jsontext.loads(section[8 : 8 + json_length].tobytes(), "the mask catalog")
    check(_Catalog, catalog, "the mask catalog")
    if count != len(catalog["masks"]):
        raise FormatError(f"the mask catalog lists {len(catalog['masks'])} masks, not {count}")
    return tuple(_parse_mask(meta, section, arch) for meta in catalog["masks"])


def _parse_mask(meta: Json, section: np.ndarray, arch: Json) -> Mask:
    layers = arch["num_layers"]
    shapes = {
        "ffn": (layers, arch["intermediate_size"]),
        "heads": (layers, arch["num_attention_heads"]),
        "layers": (1, layers),
    }
    if meta.get("has_expert_fields"):
        shapes["experts"] = (layers, (arch.get("moe") or {}).get("num_experts", 0))
    blob = section[meta["blob_off"] : meta["blob_off"] + meta["blob_len"]]
    for loops in (1, arch.get("num_loops", 1)):
        shapes["ffn"] = (layers * loops, arch["intermediate_size"])
        size = sum(rows * ceil_div(width, 8) for rows, width in shapes.values())
        if size == meta["blob_len"] == len(blob):
            data = Cursor(blob)
            rows = {k: (data.take("u1", n, ceil_div(w, 8)), w) for k, (n, w) in shapes.items()}
            return Mask(meta["name"], meta["priority"], rows)
    raise FormatError(f"mask {meta['name']!r} does not fit the architecture or its section")


def default_mask(masks: tuple[Mask, ...]) -> Mask | None:
    """The mask that applies when a request names none."""
    fallbacks = [mask for mask in masks if mask.priority == "Fallback"]
    return next(iter(fallbacks or masks), None)


def check_sparse_index(section: np.ndarray) -> None:
    """The index only speeds up other runtimes, so it is checked and not used."""
    if not len(section):
        return
    try:
        position = 8
        for _ in range(struct.unpack_from("<II", section.data)[0]):
            _, _, groups, heads = struct.unpack_from("<4I", section.data, position)
            position += 16 + 2 * groups + heads
            if position > len(section):
                raise FormatError("the sparse index is truncated")
            position += -position % 4
    except struct.error:
        raise FormatError("the sparse index is truncated") from None
