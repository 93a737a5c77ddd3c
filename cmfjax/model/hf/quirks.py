"""What only one family's config says, in both directions."""

from cmfjax._io.files import Json
from cmfjax._numeric.integers import ceil_div
from cmfjax.cmf.jsontext import short_float32
from cmfjax.errors import UnsupportedError
from cmfjax.model.nn.config import ModelConfig

_FULL = "full_attention"


class Quirks:
    def usual(self, config: Json) -> Json:
        """Settings in the spelling that the other families have."""
        return {}

    def arch(self, config: Json) -> Json:
        """What its `arch` has besides."""
        return {}

    def config(self, arch: Json, ours: ModelConfig) -> Json:
        """What an exported config has besides."""
        return {}


def _refuse(config: Json, *keys: str) -> None:
    for key in filter(config.get, keys):
        raise UnsupportedError(f"the setting {key} = {config[key]!r:.40} is not implemented")


def _layer_types(ours: ModelConfig, other: str) -> list[str]:
    return [_FULL if kind.attends else other for kind in ours.kinds]


class Granite4(Quirks):
    def usual(self, config: Json) -> Json:
        if {*(config.get("layer_types") or ["mamba"])} - {"attention", _FULL}:
            raise UnsupportedError("Mamba layers are not implemented; take a model with no `-h-`")
        _refuse(config, "num_local_experts", "attention_bias")
        return {"intermediate_size": config["shared_intermediate_size"]}

    def arch(self, config: Json) -> Json:
        rotates = config.get("position_embedding_type") == "rope"
        return {} if rotates else {"no_rope_layers": [True] * config["num_hidden_layers"]}

    def config(self, arch: Json, ours: ModelConfig) -> Json:
        return {
            "layer_types": ["attention"] * ours.layers,
            "shared_intermediate_size": ours.ffn_width,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "mamba_n_heads": 1,
            "position_embedding_type": "rope" if ours.kinds[0].rotates else "nope",
        }


class Lfm2(Quirks):
    def usual(self, config: Json) -> Json:
        _refuse(config, "conv_bias")
        width, step = config.get("block_ff_dim") or config["intermediate_size"], 1
        if config["block_auto_adjust_ff_dim"]:
            width = 2 * width // 3
            if (stretch := config["block_ffn_dim_multiplier"]) is not None:
                width, step = int(stretch * width), config["block_multiple_of"]
        return {
            "intermediate_size": ceil_div(width, step) * step,
            "rms_norm_eps": config["norm_eps"],
            "tie_word_embeddings": config.get("tie_embedding", config["tie_word_embeddings"]),
        }

    def arch(self, config: Json) -> Json:
        layers, full = range(config["num_hidden_layers"]), config.get("full_attn_idxs")
        listed = config.get("layer_types") or [
            _FULL if full is None or index in full else "conv" for index in layers
        ]
        return {
            "layer_types": ["ShortConv" if name == "conv" else "FullAttention" for name in listed],
            "linear_conv_kernel_dim": config["conv_L_cache"],
        }

    def config(self, arch: Json, ours: ModelConfig) -> Json:
        return {
            "layer_types": _layer_types(ours, "conv"),
            "conv_L_cache": arch["linear_conv_kernel_dim"],
            "norm_eps": ours.norm_eps,
            "block_auto_adjust_ff_dim": False,
        }


class Qwen35(Quirks):
    _ALIKE = (
        "linear_conv_kernel_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
    )

    def usual(self, config: Json) -> Json:
        _refuse(config, "attention_bias")
        return {}

    def arch(self, config: Json) -> Json:
        layers, every = range(config["num_hidden_layers"]), config["full_attention_interval"]
        listed = config.get("layer_types") or [_FULL * ((i + 1) % every == 0) for i in layers]
        core = {
            "kind": "gated_delta_net",
            "num_heads": config["linear_num_value_heads"],
            "value_head_dim": config["linear_value_head_dim"],
        }
        return {key: config[key] for key in self._ALIKE} | {
            "layer_types": ["FullAttention" if n == _FULL else "LinearAttention" for n in listed],
            "linear_core": core,
            "norm_style": "gemma",
        }

    def config(self, arch: Json, ours: ModelConfig) -> Json:
        alike = {key: arch[key] for key in (*self._ALIKE, "partial_rotary_factor")}
        return alike | {"layer_types": _layer_types(ours, "linear_attention")}


class Gemma4(Quirks):
    _ALIKE = (
        "hidden_size_per_layer_input",
        "num_kv_shared_layers",
        "use_double_wide_mlp",
        "attention_k_eq_v",
    )

    def usual(self, config: Json) -> Json:
        _refuse(config, "enable_moe_block", "attention_bias")
        ropes = config.get("rope_parameters") or self._ropes(1e6, 1e4, 0.25)
        if (kind := ropes[_FULL].get("rope_type")) not in ("default", "proportional"):
            raise UnsupportedError(f"RoPE scaling of type {kind!r} is not implemented for Gemma 4")
        if ropes[_FULL].get("factor", 1) != 1:
            raise UnsupportedError("a factor in proportional RoPE is not implemented")
        share = ropes[_FULL].get("partial_rotary_factor", 1) if kind == "proportional" else 1
        layers = range(config["num_hidden_layers"])
        listed = config.get("layer_types") or [
            "sliding_attention" if (index + 1) % 6 else _FULL for index in layers
        ]
        return {
            "rope_parameters": ropes | {_FULL: {"rope_theta": ropes[_FULL]["rope_theta"]}},
            "global_partial_rotary_factor": short_float32(share),
            # transformers makes the last layer see everything, whatever the config says.
            "layer_types": [*listed[:-1], _FULL],
            # Only images are read in both directions under the other value.
            "use_bidirectional_attention": config.get("use_bidirectional_attention") == "all",
        }

    def arch(self, config: Json) -> Json:
        own = {"head_dim": config["global_head_dim"]}
        if config.get("attention_k_eq_v"):
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
        if "per_layer_config" in config:
            listed = {int(key): value for key, value in (config["per_layer_config"] or {}).items()}
            own = listed.get(config["num_hidden_layers"] - 1, {})
            wanted = {i: own for i, name in enumerate(config["layer_types"]) if name == _FULL}
            if listed and (listed != wanted or own.keys() - {"head_dim", "num_key_value_heads"}):
                raise UnsupportedError("only the heads of full-attention layers may differ")
        found = {key: config.get(key) for key in (*self._ALIKE, "global_partial_rotary_factor")}
        found["global_head_dim"] = own.get("head_dim")
        found["num_global_kv_heads"] = own.get("num_key_value_heads")
        fixed = {"norm_style": "qwen", "query_pre_attn_scalar": 1.0, "attn_v_norm": True}
        return fixed | {key: value for key, value in found.items() if value}

    def config(self, arch: Json, ours: ModelConfig) -> Json:
        bases = float(arch["rope_theta"]), float(arch["rope_local_base_freq"])
        return {key: arch[key] for key in self._ALIKE if key in arch} | {
            "hidden_size_per_layer_input": ours.token_width,
            "vocab_size_per_layer_input": ours.vocab,
            "global_head_dim": ours.kinds[-1].head_dim,
            "num_global_key_value_heads": ours.kinds[-1].kv_heads,
            "rope_parameters": self._ropes(*bases, arch.get("global_partial_rotary_factor", 1.0)),
        }

    def _ropes(self, base: float, local_base: float, share: float) -> Json:
        return {
            _FULL: {
                "rope_type": "proportional",
                "rope_theta": base,
                "partial_rotary_factor": share,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        }
