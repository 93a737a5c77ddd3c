"""Storing low-rank factors as a `lora` record."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import StrPath
from cmfjax.cmf.kinds import lora


@dataclass(frozen=True)
class Module:
    a: np.ndarray
    b: np.ndarray
    scale: float


def append_lora_skill(
    path: StrPath,
    skill_id: str,
    adapted: Mapping[str, Module],
    contract: str,
    origin: Mapping[str, object],
) -> None:
    """Append a skill in quarantine. `adapted` goes by the trunk's names, without `.weight`."""
    file = cmf.open(path)
    modules = [
        {"name": name, "rank": len(module.a), "scale": module.scale}
        for name, module in adapted.items()
    ]
    record = lora.LORA.new_record(
        file.header,
        skill_id,
        lora.first_layer(modules),
        lora={"version": lora.VERSION, "modules": modules},
        prompt_contract=contract,
        origin=dict(origin),
    )
    tensors = [
        cmf.Tensor(f"skill.{skill_id}.{leaf}", "f32", values)
        for name, module in adapted.items()
        for leaf, values in zip(lora.factor_names(name), (module.a, module.b), strict=True)
    ]
    cmf.append_skill(path, record, tensors)
