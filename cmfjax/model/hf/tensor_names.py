"""Checkpoints' many spellings of a tensor, and the one that a CMF file uses."""

import re
from collections.abc import Iterable
from itertools import accumulate, pairwise

from cmfjax._io.files import Json

_IMAGE_ENCODER = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_BASE_MODEL = re.compile(r"(embed_tokens|layers|norm)\.")
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def cmf_name(key: str) -> str | None:
    """None for a part of an image encoder."""
    if _IMAGE_ENCODER.match(key):
        return None
    name = key.removeprefix("language_model.").replace("model.language_model.", "model.")
    name = name.replace(".block_sparse_moe.", ".mlp.")
    for ours, theirs in _MIXTRAL.items():
        name = name.replace(f".{theirs}.", f".{ours}.")
    return f"model.{name}" if _BASE_MODEL.match(name) else name


def fused_rows(fused: str, rows: int, arch: Json) -> dict[str, slice]:
    """The rows of each matrix in a fused one."""
    keys = arch["num_kv_heads"] * arch["head_dim"]
    sizes = (rows - 2 * keys, keys, keys) if fused == "qkv_proj" else (rows // 2, rows - rows // 2)
    spans = pairwise(accumulate(sizes, initial=0))
    return {part: slice(*span) for part, span in zip(FUSED[fused], spans, strict=True)}


def exported_names(names: Iterable[str], spelling: str) -> dict[str, list[str]]:
    """Each tensor of a checkpoint, and those of ours that stand in it, one below another."""
    exported: dict[str, list[str]] = {}
    for name in names:
        key, parts = name, [name]
        if spelling == "mixtral":
            key = name.replace(".mlp.", ".block_sparse_moe.")
            for ours, theirs in _MIXTRAL.items():
                key = key.replace(f".{ours}.", f".{theirs}.")
        for fused, members in FUSED.items() if spelling == "fused" else ():
            for member in (member for member in members if f".{member}." in name):
                key, *parts = (name.replace(member, other) for other in (fused, *members))
        exported[key] = parts
    return exported
