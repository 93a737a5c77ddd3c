"""The `lora` record, which is cmfjax's own. `docs/lifecycle.md` gives its format."""

import math
import re
from collections.abc import Mapping

from cmfjax.cmf import dtypes, schema
from cmfjax.cmf.directory import Entry
from cmfjax.errors import FormatError, UnsupportedError
from cmfjax.files import Json

VERSION = 1
MODULE = re.compile(
    r"model\.layers\.([0-9]{1,9})\."
    r"(?:self_attn\.[qkvo]|mlp\.(?:shared_expert\.)?(?:gate|up|down))_proj"
)
_MODULES = schema.list_of(
    schema.record({"name": schema.TEXT, "rank": schema.COUNT, "scale": schema.NUMBER})
)


def factor_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def state_effect(modules: list[Json]) -> Json:
    first = min(int(module["name"].split(".")[2]) for module in modules)
    return {"first_affected_layer": first, "switch": "sequence_start", "state_bytes_added": 0}


def check_lora(skill: Json, own: Mapping[str, Entry], trunk: Mapping[str, Entry]) -> None:
    if (version := skill["lora"]["version"]) != VERSION:
        raise UnsupportedError(f"skill {skill['id']!r} has lora version {version}; upgrade cmfjax")
    modules = skill["lora"].get("modules")
    _MODULES(modules, "lora.modules")
    shapes: dict[str, tuple[int, ...]] = {}
    for module in modules:
        name, rank = module["name"], module["rank"]
        matrix = trunk.get(f"{name}.weight")
        if matrix is None or len(matrix.shape) != 2 or not MODULE.fullmatch(name):
            raise FormatError(f"{name} is not an attention or FFN matrix of the trunk")
        if not rank or not math.isfinite(module["scale"]):
            raise FormatError(f"{name} needs a rank above 0 and a finite scale")
        a, b = factor_names(name)
        shapes |= {a: (rank, matrix.shape[1]), b: (matrix.shape[0], rank)}
    if not modules or len(shapes) != 2 * len(modules) or shapes.keys() != own.keys():
        raise FormatError("its modules and its tensors do not pair up")
    for name, shape in shapes.items():
        if own[name].shape != shape or own[name].dtype not in dtypes.FLOATS:
            raise FormatError(f"{name} must hold floats, in the shape {list(shape)}")
    if skill.get("layers") or skill["state_effect"] != state_effect(modules):
        raise FormatError(f"it must have no layers, and the state_effect {state_effect(modules)}")
