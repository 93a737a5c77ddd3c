"""Tensor traces: record the stages of a forward, and find where two forwards first differ.

A model's stages, in order, each after the batch and token axes:

- `embedding`, as layer 0; `attn_norm`; `qkv_matmul` and `qkv_bias`, with Q, K and V side by side;
- `q_post_rope` and `k_post_rope`, `[heads, head size]`;
- `attn_scores`, before the cap and the mask, and `attn_softmax`, both `[heads, tokens, tokens]`. A
  GPU's fused bfloat16 attention has neither;
- `attention` and `attn_out`, before and after the output projection. A recurrent layer goes
  straight to these from `attn_norm`;
- `post_attn_residual`, `ffn_norm`, `ffn_gate`, `ffn_up`, `ffn_silu`, `ffn_swigl` and `ffn_out`; or
  for experts `moe_router`, `moe_router_indices` and `moe_ffn_out`;
- `post_ffn_residual`, and for the whole model `final_norm` and `lm_head`.

`DIR/layer-N/STAGE.bin`, or `DIR/STAGE.bin` for the whole model, holds `APRT`, a u32 layer (all ones
for the whole model), a u32 count and that many f32, all little-endian. A `/` in a stage is a `+` in
its file. `DIR/trace.json` has the shapes, token ids, precision and backend.

A capture is held in memory, on one device, and a tap that runs several times has its values
stacked.
"""

from cmfjax.trace.aprt import read_tensor, write_tensor
from cmfjax.trace.compare import diff
from cmfjax.trace.folder import save
from cmfjax.trace.stages import STAGES
from cmfjax.trace.taps import Capture, capture, tap

__all__ = ["STAGES", "Capture", "capture", "diff", "read_tensor", "save", "tap", "write_tensor"]
