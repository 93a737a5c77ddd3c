"""The types of the header's JSON fields. Unknown keys are allowed and kept."""

from collections.abc import Callable
from typing import Any, TypeAlias

from cmfjax.errors import FormatError

Check: TypeAlias = Callable[[Any, str], None]


def _rule(expected: str, holds: Callable[[Any], bool]) -> Check:
    def check(value: Any, where: str) -> None:
        if not holds(value):
            raise FormatError(f"{where} must be {expected}, not {value!r:.60}")

    return check


def _is_hex64(value: Any) -> bool:
    digits = set("0123456789abcdefABCDEF")
    return isinstance(value, str) and 0 < len(value) <= 16 and set(value) <= digits


COUNT = _rule("a non-negative integer", lambda v: type(v) is int and 0 <= v < 1 << 64)
NUMBER = _rule("a number", lambda v: isinstance(v, float) or (type(v) is int and abs(v) < 1 << 64))
TEXT = _rule("a string", lambda v: isinstance(v, str))
NAME = _rule("a non-empty string", lambda v: isinstance(v, str) and v != "")
FLAG = _rule("true or false", lambda v: isinstance(v, bool))
HEX64 = _rule("up to 16 hexadecimal digits", _is_hex64)
OBJECT = _rule("an object", lambda v: isinstance(v, dict))
_LIST = _rule("a list", lambda v: isinstance(v, list))


def one_of(*choices: Any) -> Check:
    expected = " or ".join(map(repr, choices))
    return _rule(expected, lambda v: type(v) is type(choices[0]) and v in choices)


def list_of(item: Check) -> Check:
    def check(value: Any, where: str) -> None:
        _LIST(value, where)
        for index, element in enumerate(value):
            item(element, f"{where}[{index}]")

    return check


def record(
    required: dict[str, Check],
    defaulted: dict[str, Check] | None = None,
    optional: dict[str, Check] | None = None,
) -> Check:
    """A `defaulted` field may be absent; an `optional` one may also be null."""

    def check(value: Any, where: str) -> None:
        OBJECT(value, where)
        for key in required.keys() - value.keys():
            raise FormatError(f"{where} has no {key!r}")
        for key, field in (required | (defaulted or {})).items():
            if key in value:
                field(value[key], f"{where}.{key}")
        for key, field in (optional or {}).items():
            if value.get(key) is not None:
                field(value[key], f"{where}.{key}")

    return check


def _all(check: Check, names: str) -> dict[str, Check]:
    return dict.fromkeys(names.split(), check)


_LAYER_TYPE = one_of(
    "FullAttention", "SlidingAttention", "LinearAttention", "ShortConv", "Kda", "BoundedAttention"
)
_MOE = record(
    _all(COUNT, "num_experts top_k moe_intermediate_size"),
    _all(FLAG, "norm_topk_prob router_sigmoid router_resonance"),
    {"shared_expert_intermediate_size": COUNT, "routed_scaling_factor": NUMBER},
)
_YARN = record(
    {"factor": NUMBER, "original_max_position_embeddings": COUNT},
    _all(NUMBER, "beta_fast beta_slow attention_factor"),
    {"mscale_all_dim": NUMBER},
)
_ARCH = record(
    {"arch_name": TEXT, "layer_types": list_of(_LAYER_TYPE), "rms_norm_eps": NUMBER}
    | _all(COUNT, "hidden_size intermediate_size num_layers num_attention_heads num_kv_heads")
    | _all(COUNT, "head_dim vocab_size max_position_embeddings"),
    {"norm_style": one_of("qwen", "gemma"), "hidden_act": TEXT, "num_loops": COUNT}
    | _all(NUMBER, "rope_theta partial_rotary_factor embed_multiplier")
    | _all(FLAG, "tie_word_embeddings attn_v_norm qk_norm_after_rope loop_final_norm"),
    {"moe": _MOE, "yarn": _YARN, "rope_freq_factors": list_of(NUMBER)}
    | _all(NUMBER, "query_pre_attn_scalar rope_local_base_freq logit_multiplier")
    | _all(NUMBER, "attn_logit_softcapping final_logit_softcapping")
    | _all(COUNT, "sliding_window sliding_window_pattern")
    | _all(OBJECT, "linear_core anchor_core prism_hadamard"),
)
_DESCRIPTOR = record(
    _all(TEXT, "metric mean basis") | _all(COUNT, "phi_layer rank"),
    optional={"holdout": TEXT, "holdout_n": COUNT} | _all(NUMBER, "err_mean err_std"),
)
_LOOKUP = record(
    _all(COUNT, "entries keys") | {"key_norm": one_of("cmf-key-v2"), "langs": list_of(NAME)},
    {"fields": list_of(NAME)},
    {"policy": TEXT},
)
_SKILL = record(
    {"id": TEXT},
    {"layers": list_of(COUNT), "overrides": list_of(record({"name": TEXT, "base_hash": HEX64}))},
    {
        "kind": one_of("ffn_replace", "expert_append", "lookup", "lora"),
        "status": one_of("quarantine", "active", "stale_regate", "retired"),
        "selection": _DESCRIPTOR,
        "bound": record({"genome_id": TEXT, "generation": COUNT, "master_trunk_hash": HEX64}),
        "state_effect": record(
            {"first_affected_layer": COUNT, "switch": one_of("transparent", "sequence_start")},
            {"state_bytes_added": COUNT},
        ),
        "experts": record({"count": COUNT, "rank": COUNT, "shell_quantile": NUMBER}),
        "lookup": _LOOKUP,
        "lora": record({"version": COUNT}),
    }
    | _all(TEXT, "name input_mask_task base_dir_hash prompt_contract"),
)
_GENOME = record(
    _all(NAME, "id encoding")
    | _all(HEX64, "trunk_hash master_trunk_hash")
    | {"generation": COUNT, "status": one_of("pre_chat", "sealed", "candidate", "rejected")},
    optional={
        "parent": record({"id": TEXT, "generation": COUNT, "master_trunk_hash": HEX64}),
        "moe_experts": COUNT,
    },
)
_ROUTER = record(
    {
        "version": one_of(2),
        "policy": one_of("backbone_gated"),
        "granularity": one_of("request"),
        "phi": record(
            {"layer": COUNT, "pool": one_of("span_mean"), "norm": one_of("unit")},
            _all(list_of(COUNT), "prefix_ids suffix_ids"),
        ),
        "base": _DESCRIPTOR,
        "margin": NUMBER,
        "skills_hash": HEX64,
    }
)
_SEGMENT = record(
    {"kind": one_of("genome", "base", "skill"), "id": TEXT} | _all(COUNT, "data_start data_end")
)
HEADER = record(
    {
        "version": COUNT,
        "arch": _ARCH,
        "quant_type": one_of("Q8_ROW", "Q4_BLOCK", "Q8_2F", "VBIT", "BF16", "F16", "F32"),
    },
    {
        "format": TEXT,
        "skills": list_of(_SKILL),
        "lineage": list_of(record({"seq": COUNT, "event": NAME, "ts": TEXT})),
        "segments": list_of(_SEGMENT),
    },
    {
        "tokenizer_config": record(
            {},
            {"eos_token_ids": list_of(COUNT)},
            {"chat_template": TEXT} | _all(COUNT, "bos_token_id pad_token_id"),
        ),
        "section_hashes": record({}, optional=_all(HEX64, "masks vocab index")),
        "shard": record(_all(COUNT, "no count")),
        "calibration": record({"temperature": NUMBER}),
        "routing": record(
            {"samples": COUNT} | _all(NUMBER, "temperature novelty_theta target_fpr")
        ),
        "genome": _GENOME,
        "router": _ROUTER,
    },
)
