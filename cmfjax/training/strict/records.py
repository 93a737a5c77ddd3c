"""xlog's fixed records of 64-bit words, held as uint32 `[..., words, 2]`."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from cmfjax.training.strict.fields import encode


class Layout:
    """Named fields, each of some words. `layout.get(record, name)` reads one."""

    def __init__(self, description: str) -> None:
        """`description` lists the fields in order, as `name` or `name:words`."""
        self._fields: dict[str, slice] = {}
        self.words = 0
        for item in description.split():
            name, _, count = item.partition(":")
            self._fields[name] = slice(self.words, self.words + int(count or 1))
            self.words = self._fields[name].stop

    def get(self, record: Any, name: str) -> Any:
        """`[..., 2]` for a field of one word, and `[..., words, 2]` for a longer one."""
        at = self._fields[name]
        return record[..., at.start, :] if at.stop - at.start == 1 else record[..., at, :]

    def small(self, record: Any, name: str) -> Any:
        """A one-word field that is known to fit in int32."""
        return self.get(record, name)[..., 0].astype(jnp.int32)

    def take(self, record: Any, names: str) -> Any:
        """Several fields, end to end."""
        return jnp.concatenate([record[..., self._fields[n], :] for n in names.split()], -2)

    def set(self, record: Any, name: str, value: Any) -> Any:
        at = self._fields[name]
        return record.at[..., at, :].set(value.reshape(record[..., at, :].shape))

    def pack(self, *parts: bytes | int) -> np.ndarray:
        return np.frombuffer(encode(*parts), "<u4").reshape(self.words, 2)


_GEOMETRY = "ordinal basis window source_length block_size prefix_extent answer_start"
_IDENTITIES = "identity:4 source_identity:4 content_identity:4 origin:44"
ORIGIN = Layout(
    "present transition lineage_instance:4"
    " predecessor_instance:4 predecessor_word predecessor_logical:4 predecessor_state:4"
    " successor_instance:4 successor_word successor_logical:4 successor_state:4"
    " model_generation stream_serial family_id proposal"
    " model_geometry_digest:4 model_numerical_digest:4"
)
SELECTION = Layout(
    f"status row_count capacity {_GEOMETRY} {_IDENTITIES} origin_candidate training_rng:4"
)
ROSTER_ROW = Layout(f"{_GEOMETRY} origin_candidate {_IDENTITIES}")
ROW_METADATA = f"{_GEOMETRY} identity source_identity content_identity origin"
"""The fields that a selection copies from its row."""
OBJECTIVE = Layout(
    "evaluator_abi identity:4 task_identity:4 row_count capacity group_count group_member_count"
    " canary_count protected_member_count evaluator_min_bits evaluator_max_bits"
    " coefficient_bits:9 cost_unit:4 cost_cap truth_tokens:4"
)
GROUP = Layout("kind denominator member_offset member_count")
CANARY = Layout(
    "evaluator_abi kind row_ordinal lower_bound_bits upper_bound_bits memory_limit work_limit"
    " obligation_positions:3 protected_member_offset protected_member_count"
    " row_identity:4 row_content_identity:4 task_identity:4 identity:4"
)
