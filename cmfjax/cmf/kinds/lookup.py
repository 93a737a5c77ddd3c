"""`lookup`: a table of stored answers. It runs no weights of its own."""

import json
from typing import Literal

from cmfjax._io.files import Json
from cmfjax._io.validation import OMITTED, Count, Shape, check
from cmfjax.cmf import schema
from cmfjax.cmf.kinds.kind import (
    PROOF,
    ROUTING,
    Contents,
    Entries,
    Kind,
    check_layers,
    require,
)
from cmfjax.errors import FormatError

POLICIES = ("router_and_key", "key_first")


class _Table(Shape):
    entries: Count
    keys: Count
    key_norm: Literal["cmf-key-v2"]
    langs: list[schema.Name]
    fields: list[schema.Name] = OMITTED
    policy: str | None = None
    route_margin: float | None = None
    keyless: bool | None = None


def is_key_first(skill: Json) -> bool:
    return (skill.get("lookup") or {}).get("policy") == "key_first"


def _check(contents: Contents, skill: Json, tensors: Entries, earlier: list[Json]) -> None:
    check(_Table, skill["lookup"], "lookup")
    check_layers(contents, skill, has_layers=False)
    table = skill["lookup"]
    require(table["entries"] and table["keys"] and table["langs"], "its table is empty")
    for names in (table["langs"], table.get("fields", [])):
        require(len(set(names)) == len(names), f"the names {names} repeat")
    text_entry = tensors.get("lookup.text")
    layout = {
        "lookup.keys.hash": ("u64", (table["keys"],)),
        "lookup.keys.entry": ("u32", (table["keys"],)),
        "lookup.entries.off": ("u64", (table["entries"] * len(table["langs"]) + 1,)),
        "lookup.text": ("u8", (text_entry.nbytes if text_entry else 0,)),
    }
    found = {leaf: (entry.dtype, entry.shape) for leaf, entry in tensors.items()}
    require(found == layout, f"its tensors must be {layout}")
    hashes, entries, offsets, text = (
        contents.payload(tensors[leaf].name).view(dtype)
        for leaf, dtype in zip(layout, ("<u8", "<u4", "<u8", "u1"), strict=True)
    )
    require((hashes[1:] > hashes[:-1]).all(), "its key hashes are not strictly ascending")
    require(int(entries.max()) < table["entries"], "a key points past the last entry")
    ordered = (offsets[1:] >= offsets[:-1]).all() and int(offsets[-1]) <= len(text)
    require(ordered, "its text offsets are out of order or out of range")
    try:
        str(text.data, "utf-8")
    except UnicodeDecodeError:
        raise FormatError("its text is not UTF-8") from None
    starts = text[offsets[offsets < len(text)]]
    require((starts & 0xC0 != 0x80).all(), "a text offset falls inside a character")


def _check_new(contents: Contents, skill: Json) -> None:
    """Writers are stricter than readers: every slot must parse, and the policy be known."""
    policy = skill["lookup"].get("policy")
    require(policy in (None, *POLICIES), f"unknown lookup policy {policy!r}")
    prefix = f"skill.{skill['id']}.lookup"
    offsets = contents.payload(f"{prefix}.entries.off").view("<u8").tolist()
    text = contents.payload(f"{prefix}.text").tobytes()
    for slot in range(len(offsets) - 1):
        try:
            card = json.loads(text[offsets[slot] : offsets[slot + 1]])
        except ValueError:
            card = None
        require(isinstance(card, dict), f"skill {skill['id']!r}: slot {slot} is no JSON object")


LOOKUP = Kind("lookup", "lookup", _check, PROOF + ROUTING, check_new=_check_new)
