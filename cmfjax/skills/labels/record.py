"""Storing a fitted head as a `labels` record."""

from collections.abc import Mapping, Sequence

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import StrPath
from cmfjax.cmf.kinds.labels import LABELS, VERSION
from cmfjax.routing.fitting.fit import last_fifth
from cmfjax.skills.labels.fitting import FittedHead

# Early layers keep the words, and later ones the meaning. The deepest is the router's deepest.
_DEPTHS = (0.2, 0.67, 1.0)


def state_layers(depth: int) -> list[int]:
    return sorted({max(round(share * last_fifth(depth).start) - 1, 0) for share in _DEPTHS})


def append_label_skill(
    path: StrPath,
    skill_id: str,
    head: FittedHead,
    prefix_ids: Sequence[int],
    contract: str,
    origin: Mapping[str, object],
) -> None:
    """Append `head`, fitted on φ at `state_layers` after `prefix_ids`, as a skill in quarantine."""
    header = cmf.open(path).header
    reading = {
        "state_layers": state_layers(header["arch"]["num_layers"]),
        "prefix_ids": [*prefix_ids],
    }
    own = {"version": VERSION} | reading | head.settings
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
