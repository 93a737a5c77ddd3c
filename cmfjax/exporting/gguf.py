"""Writing a Llama, Qwen or Granite model as one GGUF file, for llama.cpp."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cmfjax._io.files import Json
from cmfjax.errors import UnsupportedError
from cmfjax.model.chat.frame import Frame
from cmfjax.model.nn.config import ModelConfig

_ARCHITECTURES = {"llama": "LLAMA", "mistral": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
_ARCHITECTURES |= dict.fromkeys(("granite", "granitemoehybrid"), "GRANITE")
_ROTATED = re.compile(r"self_attn\.[qk]_proj\.")


def check_gguf(arch: Json, config: ModelConfig, frame: Frame) -> None:
    """Refuse, before any long work, what llama.cpp would run differently."""
    is_plain = all(kind.rotates and not kind.window for kind in config.kinds)
    if arch["arch_name"] not in _ARCHITECTURES or not is_plain or arch.get("yarn"):
        raise UnsupportedError(
            "GGUF export takes dense Llama, Mistral, Qwen2, Qwen3 and Granite models with no "
            "sliding window or YaRN; export as hf, and use llama.cpp's converter"
        )
    _splitting_rule(json.loads(frame.tokenizer_json))
    _library()


def write_gguf(
    path: Path,
    arch: Json,
    config: ModelConfig,
    tensors: Mapping[str, Callable[[], np.ndarray]],
    frame: Frame,
    template: str | None,
    special_ids: Json,
) -> None:
    gguf, family = _library(), _ARCHITECTURES[arch["arch_name"]]
    writer = gguf.GGUFWriter(
        path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH[family]], use_temp_file=True
    )
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(arch.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if family == "GRANITE":
        writer.add_embedding_scale(config.embedding_scale)
        writer.add_attention_scale(config.attention_scale)
        writer.add_residual_scale(config.residual_scale)
        writer.add_logit_scale(1 / config.logit_scale)
    _add_tokenizer(writer, config.vocab, frame, special_ids)
    if template:
        writer.add_chat_template(template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family], config.layers)
    if factors := arch.get("rope_freq_factors"):
        writer.add_tensor("rope_freqs.weight", np.array(factors, np.float32))
    for name, read in tensors.items():
        values, stored_name = read(), names.get_name(name, (".weight", ".bias"))
        if family in ("LLAMA", "GRANITE") and _ROTATED.search(name):
            # llama.cpp rotates neighbouring dimensions of a Llama head, and not its two halves.
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            writer.add_tensor(stored_name, values.astype(np.float32))
        elif values.dtype.name == "bfloat16":
            writer.add_tensor(
                stored_name, values.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(stored_name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _library() -> Any:
    try:
        import gguf
    except ImportError:
        raise UnsupportedError("this needs the gguf package; install cmfjax[gguf]") from None
    return gguf


def _splitting_rule(tokenizer: Json) -> str:
    """llama.cpp's name for how text is cut up before merging."""
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = [step.get("type") for step in steps]
    if tokenizer["model"]["type"] == "BPE":
        if kinds == ["ByteLevel"] and not splitter.get("add_prefix_space"):
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"]:
            return "smollm"
        pattern = steps[0]["pattern"].get("Regex", "") if kinds == ["Split", "ByteLevel"] else ""
        in_threes = "llama-bpe" if tokenizer["model"].get("ignore_merges") else "dbrx"
        for mark, name in ((r"\p{L}+|\p{N}{1,3}|", in_threes), (r"\p{L}+|\p{N}|", "qwen2")):
            if mark in pattern:
                return name
    raise UnsupportedError(
        "GGUF export knows the byte-level tokenizers of GPT-2, SmolLM, Llama 3, Qwen and Granite; "
        "export as hf, and use llama.cpp's converter"
    )


def _add_tokenizer(writer: Any, size: int, frame: Frame, special_ids: Json) -> None:
    kinds, tokenizer = _library().TokenType, json.loads(frame.tokenizer_json)
    tokens = {index: (text, kinds.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = (
            added["content"],
            kinds.CONTROL if added["special"] else kinds.USER_DEFINED,
        )
    listed = [tokens.get(index, (f"[PAD{index}]", kinds.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitting_rule(tokenizer))
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([kind for _, kind in listed])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    )
    writer.add_add_bos_token(bool(frame.with_bos([])))
    if special_ids.get("bos_token_id") is not None:
        writer.add_bos_token_id(special_ids["bos_token_id"])
    if frame.end_of_turn is not None:
        writer.add_eos_token_id(frame.end_of_turn)
