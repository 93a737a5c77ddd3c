"""Checkpoints' many spellings of a tensor, and the one that a CMF file uses."""

import re
from collections.abc import Iterable
from itertools import accumulate, pairwise

from cmfjax._io.files import Json

_NOT_TEXT = re.compile(
    r"mtp\.|(model\.)?"
    r"(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
)
_BASE_MODEL = re.compile(r"(embed_tokens\w*|layers|norm|embedding_norm|per_layer_\w+)\.")
_NUMBERED = {".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}
_RENAMED = {
    "mixtral": _NUMBERED | {".mlp.": ".block_sparse_moe."},
    "lfm2": _NUMBERED
    | {
        ".mlp.": ".feed_forward.",
        ".short_conv.": ".conv.",
        ".input_layernorm.": ".operator_norm.",
        ".post_attention_layernorm.": ".ffn_norm.",
        "model.norm.": "model.embedding_norm.",
        ".self_attn.o_proj.": ".self_attn.out_proj.",
        ".q_norm.": ".q_layernorm.",
        ".k_norm.": ".k_layernorm.",
    },
    "granite4": {
        ".mlp.gate_up_proj.": ".shared_mlp.input_linear.",
        ".mlp.down_proj.": ".shared_mlp.output_linear.",
    },
}
"""By spelling: parts of our names, and what stands for each."""
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FUSED_IN = {"fused": tuple(FUSED), "granite4": ("gate_up_proj",)}
TOKEN_TABLE = "model.embed_tokens_per_layer.weight"
ALL_LAYERS = {
    TOKEN_TABLE: "per_layer_embedding.weight",
    "model.per_layer_model_projection.weight": "per_layer_model_projection.weight",
}
"""Tensors that hold a part for each layer: the table in its columns, the other in its rows."""
EVERY_LAYER = "per_layer_projection_norm.weight"
"""A checkpoint has it once, and a file in each layer."""


def cmf_name(key: str) -> str | None:
    """Of a tensor or a module. None for a part that reads images or sound, or drafts tokens."""
    if _NOT_TEXT.match(key):
        return None
    name = key.removeprefix("language_model.").replace("model.language_model.", "model.") + "."
    name = f"model.{name}" if _BASE_MODEL.match(name) else name
    for ours, theirs in {pair: None for own in _RENAMED.values() for pair in own.items()}:
        name = name.replace(theirs, ours, 1)
    return name[:-1]


def fused_rows(fused: str, rows: int, arch: Json) -> dict[str, slice]:
    """The rows of each matrix in a fused one."""
    keys = arch["num_kv_heads"] * arch["head_dim"]
    sizes = (rows - 2 * keys, keys, keys) if fused == "qkv_proj" else (rows // 2, rows - rows // 2)
    spans = pairwise(accumulate(sizes, initial=0))
    return {part: slice(*span) for part, span in zip(FUSED[fused], spans, strict=True)}


def exported_names(names: Iterable[str], spelling: str) -> dict[str, list[str]]:
    """Each tensor of a checkpoint, and those of ours that stand in it, one after another."""
    exported: dict[str, list[str]] = {}
    of_all_layers = {own: whole for whole, own in ALL_LAYERS.items()}
    for name in names:
        key, parts, leaf = name, [name], name.split(".", 3)[-1]
        if leaf in of_all_layers:
            key = of_all_layers[leaf]
            parts = sorted([*exported.get(key, ()), name], key=lambda n: int(n.split(".")[2]))
        elif leaf == EVERY_LAYER:
            key = f"model.{leaf}"
        for fused in _FUSED_IN.get(spelling, ()):
            for member in (member for member in FUSED[fused] if f".{member}." in name):
                key, *parts = (name.replace(member, other) for other in (fused, *FUSED[fused]))
        for ours, theirs in _RENAMED.get(spelling, {}).items():
            key = key.replace(ours, theirs)
        exported[key] = parts
    return exported
