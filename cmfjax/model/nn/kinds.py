"""How each layer of a model differs from the others, read from a file's `arch`."""

from typing import NamedTuple

from cmfjax._io.files import Json
from cmfjax.errors import FormatError, UnsupportedError

ATTENTION, CONVOLUTION, DELTA = "attention", "convolution", "delta"
_MIXERS = {
    "FullAttention": ATTENTION,
    "SlidingAttention": ATTENTION,
    "ShortConv": CONVOLUTION,
    "LinearAttention": DELTA,
}
_MAX_HEAD_DIM = 4096


class LayerKind(NamedTuple):
    mixer: str
    """How a token learns of the earlier ones."""
    window: int | None
    """How many positions it attends to; None for all."""
    rotates: bool
    head_dim: int
    kv_heads: int
    ffn_width: int
    lends: int | None = None
    """Where in the stream it leaves its keys and values, for later layers that have none."""
    borrows: int | None = None
    """Where in the stream it finds them, if it is such a layer."""

    @property
    def attends(self) -> bool:
        return self.mixer == ATTENTION

    @property
    def keys_width(self) -> int:
        return self.kv_heads * self.head_dim


def layer_kinds(arch: Json, stream: int) -> tuple[tuple[LayerKind, ...], int]:
    """The kinds, and the width of a `stream` that also carries the keys and values they share."""
    for name in set(arch["layer_types"]) - _MIXERS.keys():
        raise UnsupportedError(f"layers of type {name} are not implemented")
    unrotated, kinds = _unrotated(arch.get("no_rope_layers") or []), list[LayerKind]()
    for index, (name, window) in enumerate(zip(arch["layer_types"], _windows(arch), strict=True)):
        head_dim = (not window and arch.get("global_head_dim")) or arch["head_dim"]
        kv_heads = (not window and arch.get("num_global_kv_heads")) or arch["num_kv_heads"]
        if not (kv_heads and arch["num_attention_heads"]) or arch["num_attention_heads"] % kv_heads:
            raise FormatError("a model needs query heads in whole groups per KV head")
        if head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
            raise FormatError(f"head_dim must be even and at most {_MAX_HEAD_DIM}, not {head_dim}")
        rotates = _MIXERS[name] == ATTENTION and index not in unrotated
        sizes = head_dim, kv_heads, arch["intermediate_size"]
        kinds.append(LayerKind(_MIXERS[name], window, rotates, *sizes))
    if not kinds:
        raise FormatError("a model needs layers")
    first = max(len(kinds) - (arch.get("num_kv_shared_layers") or 0), 0)
    lenders = {kind.window: index for index, kind in enumerate(kinds[:first]) if kind.attends}
    for index, kind in enumerate(kinds[first:], first):
        if (lender := lenders.get(kind.window)) is None or not kind.attends:
            raise FormatError(
                f"layer {index} shares keys and values, but none before it is like it"
            )
        if kinds[lender].lends is None:
            kinds[lender], stream = (
                kinds[lender]._replace(lends=stream),
                stream + 2 * kind.keys_width,
            )
        width = kind.ffn_width * (2 if arch.get("use_double_wide_mlp") else 1)
        kinds[index] = kind._replace(borrows=kinds[lender].lends, ffn_width=width)
    return tuple(kinds), stream


def _windows(arch: Json) -> tuple[int | None, ...]:
    window, pattern = arch.get("sliding_window"), arch.get("sliding_window_pattern")
    sliding = [kind == "SlidingAttention" for kind in arch["layer_types"]]
    if any(sliding) and not window:
        raise FormatError("SlidingAttention layers need a sliding_window")
    if window and pattern and not any(sliding):
        sliding = [(index + 1) % pattern != 0 for index in range(len(sliding))]
    return tuple(window if slides else None for slides in sliding)


def _unrotated(listed: list) -> tuple[int, ...]:
    """A flag for each layer or, in files from 0.2.0, the layers' numbers."""
    are_flags = all(isinstance(entry, bool) for entry in listed)
    return tuple(i for i, flag in enumerate(listed) if flag) if are_flags else tuple(listed)
