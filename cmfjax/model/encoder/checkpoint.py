"""An encoder from a Hugging Face folder or the hub, as sentence-transformers saves them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmfjax._io.files import Json, StrPath, read_bytes, read_json, read_json_object
from cmfjax.cmf.encoder import MATRICES, VERSION, tensor_shapes
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.encoder.reading import parse_tokenizer
from cmfjax.model.encoder.stored import StoredEncoder
from cmfjax.model.hf.chat_files import optional_json
from cmfjax.model.hf.hub import download
from cmfjax.model.hf.stored_tensors import StoredTensor, float_tensors

_FILES = ("config.json", "tokenizer.json", "modules.json", "sentence_bert_config.json")
_POOLS = {"mean_tokens": "mean", "mean": "mean", "cls_token": "first", "cls": "first"}
# Longer windows cost attention's square, and few encoders were trained on them.
_LONGEST_WINDOW = 512


class _Family(NamedTuple):
    layer: str
    modules: tuple[str, ...]
    """Its names for `MATRICES`, and then for the two norms."""
    skips_positions: bool = False
    """Whether positions are counted from after the padding's id."""


_FFN = ("intermediate.dense", "output.dense")
_BERT = _Family(
    "encoder.layer",
    (
        *(f"attention.self.{name}" for name in ("query", "key", "value")),
        *("attention.output.dense", *_FFN, "attention.output.LayerNorm", "output.LayerNorm"),
    ),
)
_FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT._replace(skips_positions=True),
    "xlm-roberta": _BERT._replace(skips_positions=True),
    "mpnet": _Family(
        "encoder.layer",
        (
            *(f"attention.attn.{n}" for n in "qkvo"),
            *_FFN,
            "attention.LayerNorm",
            "output.LayerNorm",
        ),
        skips_positions=True,
    ),
    "distilbert": _Family(
        "transformer.layer",
        (
            *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
            *("ffn.lin1", "ffn.lin2", "sa_layer_norm", "output_layer_norm"),
        ),
    ),
}
_WORDS, _POSITIONS = "embeddings.word_embeddings.weight", "embeddings.position_embeddings.weight"
_TYPES = "embeddings.token_type_embeddings.weight"
_DISTANCES = "encoder.relative_attention_bias.weight"


def open_encoder(source: StrPath) -> StoredEncoder:
    """From a folder, a hub id or `id@revision`. No weight is read yet."""
    local = Path(source).is_dir()

    def fetch(snapshot: Callable[..., str]) -> str:
        return snapshot(allow_patterns=[*_FILES, "*Pooling/config.json", "model.safetensors"])

    folder = Path(source) if local else download(str(source), _family, fetch)
    family, stored = _family(folder / "config.json", source), _tensors(folder)
    config, tokenizer = read_json(folder / "config.json"), read_bytes(folder / "tokenizer.json")
    try:
        settings, tensors = _translate(folder, config, family, stored)
    except KeyError as error:
        raise InputError(f"{source} is no whole encoder: it lacks {error}") from None
    parsed = parse_tokenizer(tokenizer)
    if len(marks := parsed.encode("").ids) != 2:
        raise UnsupportedError(f"{source}: its tokenizer must put one mark at each end of a text")
    if parsed.get_vocab_size() > settings["vocab"]:
        raise InputError(f"{source}: its tokenizer has more tokens than it has embeddings")
    named = {
        "version": VERSION,
        "name": folder.resolve().name if local else str(source).partition("@")[0],
        "revision": None if local else folder.name,
    }
    return StoredEncoder(named | settings | {"marks": marks}, tokenizer, tensors)


def _family(path: Path, source: StrPath) -> _Family:
    config = read_json_object(path)
    if (kind := config.get("model_type")) not in _FAMILIES:
        raise UnsupportedError(
            f"{source} is of the type {kind!r}, and an encoder must be {', '.join(_FAMILIES)}"
        )
    usual = {"hidden_act": "gelu", "activation": "gelu", "position_embedding_type": "absolute"}
    for key, value in (usual | {"is_decoder": False}).items():
        if config.get(key, value) != value:
            raise UnsupportedError(f"{source}: its {key} is {config[key]!r}, and must be {value!r}")
    return _FAMILIES[kind]


def _tensors(folder: Path) -> dict[str, StoredTensor]:
    """By their names in a bare model. One with a task's head has a prefix on each."""
    stored = float_tensors(folder)
    prefix = next((key.removesuffix(_WORDS) for key in stored if key.endswith(_WORDS)), "")
    return {
        key.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for key, tensor in stored.items()
    }


def _translate(
    folder: Path, config: Json, family: _Family, stored: dict[str, StoredTensor]
) -> tuple[Json, dict[str, Callable[[], np.ndarray]]]:
    own = optional_json(folder / "sentence_bert_config.json")
    layers = config.get("n_layers") or config["num_hidden_layers"]
    modules = {"norm": "embeddings.LayerNorm"} | {
        f"layers.{n}.{ours}": f"{family.layer}.{n}.{theirs}"
        for n in range(layers)
        for ours, theirs in zip(
            (*MATRICES, "attention_norm", "ffn_norm"), family.modules, strict=True
        )
    }
    found = {
        f"{ours}.{part}": stored[f"{theirs}.{part}"]
        for ours, theirs in modules.items()
        for part in ("weight", "bias")
    }
    found |= {"words": stored[_WORDS]}
    found |= {"distances": stored[_DISTANCES]} if _DISTANCES in stored else {}
    first = (config.get("pad_token_id", 1) + 1) * family.skips_positions
    window = min(stored[_POSITIONS].shape[0] - first, own.get("max_seq_length") or _LONGEST_WINDOW)
    settings = {
        "layers": layers,
        "heads": config.get("n_heads") or config["num_attention_heads"],
        "hidden": stored[_WORDS].shape[1],
        "ffn_width": found["layers.0.up.weight"].shape[0],
        "vocab": stored[_WORDS].shape[0],
        "window": min(window, _LONGEST_WINDOW),
        "eps": float(config.get("layer_norm_eps", 1e-12)),
        "pool": _pool(folder),
        "lowercase": bool(own.get("do_lower_case")),
        "distances": "distances" in found,
    }
    for name, tensor in found.items():
        if tensor.shape != (wanted := tensor_shapes(settings)[name]):
            raise InputError(f"{tensor.file}: {tensor.key} must have the shape {list(wanted)}")

    def positions() -> np.ndarray:
        """With the first token type's vector, which every token has."""
        table = stored[_POSITIONS].read()[first:][: settings["window"]].astype(np.float32)
        return table + stored[_TYPES].read()[:1].astype(np.float32) if _TYPES in stored else table

    return settings, {name: t.read for name, t in found.items()} | {"positions": positions}


def _pool(folder: Path) -> str:
    listing, pools = folder / "modules.json", ["mean"]
    for module in read_json(listing) if listing.is_file() else ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = read_json_object(folder / module["path"] / "config.json")
            chosen = (key for key, on in config.items() if on and key.startswith("pooling_mode_"))
            named = config.get("pooling_mode")
            pools = [named] if named else [key.removeprefix("pooling_mode_") for key in chosen]
        elif kind not in ("Transformer", "Normalize"):
            raise UnsupportedError(f"{listing} has a {kind} module, which cmfjax does not run")
    if len(pools) != 1 or str(pools[0]) not in _POOLS:
        raise UnsupportedError(
            f"{folder} pools by {pools}, and must by the mean or the first token"
        )
    return _POOLS[pools[0]]
