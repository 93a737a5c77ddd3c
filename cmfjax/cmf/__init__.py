"""The CMF v2 container: read, write, verify and append. It does not import JAX.

Opening validates the header and maps the weights. A header has at most 128 MiB and 64 levels, and a
file a million tensors with names of 1,024 bytes. A `blr` tensor has at most 4,096 values for each
stored byte.

An append takes a lock, writes at the end, syncs, and then repoints the 128-byte envelope in one
write, within one sector. So a kill or a full disk leaves the old model or the new one. cortiq drops
unknown header keys, so ours live in `provenance`, and in a skill's `origin` and `gate`. A
checkpoint's `tokenizer.model` is a tensor of that name.

These records are our own:

- `lora` has `version` and `modules`, each with a trunk matrix's `name`, a `rank` and a `scale`. Its
  tensors are `skill.ID.NAME.lora_A.weight` `[rank, in]` and `lora_B.weight` `[out, rank]`, and it
  computes `W x + scale * B (A x)`.
- `labels` has `version`, the labels' `names` and `separator`, where φ is read (`state_layers`, with
  -1 for the encoder, and `prefix_ids`), the sizes of its tensors, and its thresholds. Its float32
  tensors are `skill.ID.labels.NAME`: the fields of `LabelHead`, `asking` if it looks inside
  messages, and `tuning.LAYER.MATRIX.a` and `.b`. A spelling feature is the CRC-32, modulo
  `buckets`, of a word, a pair of words or a run of 2 to 5 letters, after NFKC and case folding.
  Version 1 is a pair of discriminants on the backbone's states.
- `encoder`, in the header, has its `name`, `revision`, sizes, `window`, `pool` and `marks`. Its
  tensors are `route.encoder.NAME`, with `tokenizer` for the bytes of its `tokenizer.json`. It is
  appended once and never replaced, and a router that reads it has `phi.pool` set to `encoder`.
"""

from cmfjax.cmf.append import append_skill, update_header
from cmfjax.cmf.hashing import hash64
from cmfjax.cmf.reader import CmfFile, open
from cmfjax.cmf.verify import verify
from cmfjax.cmf.writer import Tensor, write

__all__ = [
    "CmfFile",
    "Tensor",
    "append_skill",
    "hash64",
    "open",
    "update_header",
    "verify",
    "write",
]
