"""The types of the header's JSON fields. Unknown keys are allowed and kept.

The header stays a dictionary, since a sealed one must keep its keys and its numbers' spelling.
"""

from typing import Annotated, Literal

from pydantic import Field

from cmfjax._io.validation import OMITTED, Count, Shape
from cmfjax.cmf.status import Status

Name = Annotated[str, Field(min_length=1)]
Hex64 = Annotated[str, Field(pattern="^[0-9a-fA-F]{1,16}$")]
_LayerType = Literal[
    "FullAttention", "SlidingAttention", "LinearAttention", "ShortConv", "Kda", "BoundedAttention"
]


class _Moe(Shape):
    num_experts: Count
    top_k: Count
    moe_intermediate_size: Count
    norm_topk_prob: bool = OMITTED
    router_sigmoid: bool = OMITTED
    router_resonance: bool = OMITTED
    shared_expert_intermediate_size: Count | None = None
    routed_scaling_factor: float | None = None


class _Yarn(Shape):
    factor: float
    original_max_position_embeddings: Count
    beta_fast: float = OMITTED
    beta_slow: float = OMITTED
    attention_factor: float = OMITTED
    mscale_all_dim: float | None = None


class _Arch(Shape):
    arch_name: str
    layer_types: list[_LayerType]
    rms_norm_eps: float
    hidden_size: Count
    intermediate_size: Count
    num_layers: Count
    num_attention_heads: Count
    num_kv_heads: Count
    head_dim: Count
    vocab_size: Count
    max_position_embeddings: Count
    norm_style: Literal["qwen", "gemma"] = OMITTED
    hidden_act: str = OMITTED
    num_loops: Count = OMITTED
    rope_theta: float = OMITTED
    partial_rotary_factor: float = OMITTED
    embed_multiplier: float = OMITTED
    tie_word_embeddings: bool = OMITTED
    attn_v_norm: bool = OMITTED
    qk_norm_after_rope: bool = OMITTED
    loop_final_norm: bool = OMITTED
    moe: _Moe | None = None
    yarn: _Yarn | None = None
    rope_freq_factors: list[float] | None = None
    query_pre_attn_scalar: float | None = None
    rope_local_base_freq: float | None = None
    no_rope_layers: list[bool] | list[Count] | None = None
    attention_sink: bool = OMITTED
    residual_multiplier: float | None = None
    logit_multiplier: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    sliding_window: Count | None = None
    sliding_window_pattern: Count | None = None
    linear_core: dict | None = None
    linear_conv_kernel_dim: Count | None = None
    linear_num_key_heads: Count | None = None
    linear_num_value_heads: Count | None = None
    linear_key_head_dim: Count | None = None
    linear_value_head_dim: Count | None = None
    global_head_dim: Count | None = None
    num_global_kv_heads: Count | None = None
    global_partial_rotary_factor: float | None = None
    num_kv_shared_layers: Count | None = None
    hidden_size_per_layer_input: Count | None = None
    anchor_core: dict | None = None
    prism_hadamard: dict | None = None


class _Descriptor(Shape):
    metric: str
    mean: str
    basis: str
    phi_layer: Count
    rank: Count
    holdout: str | None = None
    holdout_n: Count | None = None
    err_mean: float | None = None
    err_std: float | None = None


class _Binding(Shape):
    genome_id: str
    generation: Count
    master_trunk_hash: Hex64


class _StateEffect(Shape):
    first_affected_layer: Count
    switch: Literal["transparent", "sequence_start"]
    state_bytes_added: Count = OMITTED


class _Skill(Shape):
    id: str
    layers: list[Count] = OMITTED
    overrides: list = OMITTED
    status: Annotated[Status, Field(strict=False)] | None = None
    selection: _Descriptor | None = None
    bound: _Binding | None = None
    state_effect: _StateEffect | None = None
    experts: dict | None = None
    lookup: dict | None = None
    lora: dict | None = None
    kind: str | None = None
    name: str | None = None
    input_mask_task: str | None = None
    base_dir_hash: str | None = None
    prompt_contract: str | None = None


class _Parent(Shape):
    id: str
    generation: Count
    master_trunk_hash: Hex64


class _Genome(Shape):
    id: Name
    encoding: Name
    trunk_hash: Hex64
    master_trunk_hash: Hex64
    generation: Count
    status: Literal["pre_chat", "sealed", "candidate", "rejected"]
    parent: _Parent | None = None
    moe_experts: Count | None = None


class _Phi(Shape):
    layer: Count
    pool: Literal["span_mean", "key_span", "encoder"]
    norm: Literal["unit"]
    prefix_ids: list[Count] = OMITTED
    suffix_ids: list[Count] = OMITTED


class _Router(Shape):
    version: Annotated[int, Field(ge=2, le=2)]
    policy: Literal["backbone_gated"]
    granularity: Literal["request"]
    phi: _Phi
    base: _Descriptor
    margin: float
    skills_hash: Hex64


class _Event(Shape):
    seq: Count
    event: Name
    ts: str


class _Segment(Shape):
    kind: Literal["genome", "base", "skill"]
    id: str
    data_start: Count
    data_end: Count


class _TokenizerConfig(Shape):
    eos_token_ids: list[Count] = OMITTED
    chat_template: str | None = None
    bos_token_id: Count | None = None
    pad_token_id: Count | None = None


class _SectionHashes(Shape):
    masks: Hex64 | None = None
    vocab: Hex64 | None = None
    index: Hex64 | None = None


class _Shard(Shape):
    no: Count
    count: Count


class _Calibration(Shape):
    temperature: float


class _Routing(Shape):
    samples: Count
    temperature: float
    novelty_theta: float
    target_fpr: float


class Header(Shape):
    version: Count
    arch: _Arch
    quant_type: Literal["Q8_ROW", "Q4_BLOCK", "Q8_2F", "VBIT", "BF16", "F16", "F32"]
    format: str = OMITTED
    skills: list[_Skill] = OMITTED
    lineage: list[_Event] = OMITTED
    segments: list[_Segment] = OMITTED
    tokenizer_config: _TokenizerConfig | None = None
    section_hashes: _SectionHashes | None = None
    shard: _Shard | None = None
    calibration: _Calibration | None = None
    routing: _Routing | None = None
    genome: _Genome | None = None
    router: _Router | None = None
