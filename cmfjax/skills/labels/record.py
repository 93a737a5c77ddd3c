"""Storing a fitted head as a `labels` record."""

from collections.abc import Mapping

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import StrPath
from cmfjax.cmf.kinds.labels import LABELS, VERSION
from cmfjax.model.encoder.network import Factors
from cmfjax.routing.fitting.fit import last_fifth
from cmfjax.skills.labels.fitting import FittedHead

# Early layers keep the words, and later ones the meaning. The deepest is the router's deepest.
_DEPTHS = (0.2, 0.67, 1.0)


def state_layers(depth: int) -> list[int]:
    """What a head reads of the backbone, if it has no encoder."""
    return sorted({max(round(share * last_fifth(depth).start) - 1, 0) for share in _DEPTHS})


def append_label_skill(
    path: StrPath, skill_id: str, head: FittedHead, contract: str, origin: Mapping[str, object]
) -> None:
    """Append `head`, whose settings are whole by now, as a skill in quarantine."""
    header, own = cmf.open(path).header, {"version": VERSION} | head.settings
    record = LABELS.new_record(
        header, skill_id, None, labels=own, prompt_contract=contract, origin=dict(origin)
    )
    tensors = [
        cmf.Tensor(
            f"skill.{skill_id}.labels.{name}", "f32", np.ascontiguousarray(values, np.float32)
        )
        for name, values in head.tensors.items()
    ]
    cmf.append_skill(path, record, tensors)


def factor_tensors(factors: Factors) -> dict[str, np.ndarray]:
    return {
        f"tuning.{layer}.{matrix}.{side}": np.asarray(values)
        for layer, block in enumerate(factors)
        for matrix, pair in block.items()
        for side, values in pair.items()
    }
