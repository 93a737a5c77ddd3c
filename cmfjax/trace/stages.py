"""The names of a transformer's stages, in computation order, and lists of them."""

import difflib
import re

from cmfjax.errors import InputError
from cmfjax.trace.taps import is_within

WHOLE_MODEL_STAGES = ("final_norm", "lm_head")
STAGES = (
    "embedding", "attn_norm", "qkv_matmul", "qkv_bias", "q_post_rope", "k_post_rope",
    "attn_scores", "attn_softmax", "attention", "attn_out", "post_attn_residual", "ffn_norm",
    "ffn_gate", "ffn_up", "ffn_silu", "ffn_swigl", "moe_router", "moe_router_indices", "ffn_out",
    "moe_ffn_out", "post_ffn_residual", *WHOLE_MODEL_STAGES,
)  # fmt: skip
EXACT_STAGES = ("moe_router_indices",)
"""They hold ids, to which no tolerance applies."""
_ALIASES = {"layer_output": "post_ffn_residual"}


def canonical_name(name: str) -> str:
    return _ALIASES.get(name, name)


def parse_stages(text: str, known: tuple[str, ...] = STAGES) -> tuple[str, ...]:
    """A comma-separated list, in any case and spacing, or `all`. A name includes those in it."""
    chosen: set[str] = set()
    for name in (canonical_name(item.strip().lower()) for item in text.split(",")):
        if not name:
            raise InputError(f"the stage list {text!r} has an empty name")
        within = {stage for stage in known if is_within(stage.lower(), name)}
        if name != "all" and not within:
            [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
            raise InputError(f"unknown stage {name!r}; did you mean {nearest!r}?")
        chosen |= set(known) if name == "all" else within
    return tuple(name for name in known if name in chosen)


def parse_layers(text: str | None, depth: int) -> frozenset[int]:
    """Numbers and ranges, such as `0,4-7`; `4..8` leaves its end out. None is every layer."""
    if text is None or text.strip().lower() == "all":
        return frozenset(range(depth))
    layers: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:(-|\.\.)([0-9]{1,9}))?\s*", item)
        span = match and range(int(match[1]), int(match[3] or match[1]) + (match[2] != ".."))
        if not span or span.stop > depth:
            raise InputError(f"{item!r} names no layers of this model, which has 0 to {depth - 1}")
        layers.update(span)
    return frozenset(layers)
