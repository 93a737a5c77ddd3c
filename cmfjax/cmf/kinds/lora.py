"""The `lora` record, which is cmfjax's own. The package's docstring gives its format."""

import math
import re

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax.cmf import dtypes
from cmfjax.cmf.kinds.kind import (
    PROOF,
    QUALITY,
    ROUTING,
    Contents,
    Entries,
    Kind,
    Overlay,
    check_version,
    state_effect,
)
from cmfjax.errors import FormatError

VERSION = 1
MODULE = re.compile(
    r"model\.layers\.([0-9]{1,9})\."
    r"(?:(?:self_attn\.[qkvo]|mlp\.(?:shared_expert\.)?(?:gate|up|down)|short_conv\.(?:in|out))_proj"
    r"|linear_attn\.(?:in_proj_(?:qkv|[zab])|out_proj)|per_layer_(?:input_gate|projection))"
)


class _Module(Shape):
    name: str
    rank: Count
    scale: float


def factor_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def first_layer(modules: list[Json]) -> int:
    return min(int(module["name"].split(".")[2]) for module in modules)


def _check(contents: Contents, skill: Json, own: Entries, earlier: list[Json]) -> None:
    check_version(skill["lora"], "lora", f"skill {skill['id']!r}", VERSION)
    modules = skill["lora"].get("modules")
    check(list[_Module], modules, "lora.modules")
    shapes: dict[str, tuple[int, ...]] = {}
    for module in modules:
        name, rank = module["name"], module["rank"]
        matrix = contents.entries.get(f"{name}.weight")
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
    effect = state_effect(first_layer(modules))
    if skill.get("layers") or skill["state_effect"] != effect:
        raise FormatError(f"it must have no layers, and the state_effect {effect}")


def _overlay(skill: Json, tensors: Entries) -> Overlay:
    prefix = f"skill.{skill['id']}."
    return Overlay(
        adapted={
            f"{module['name']}.weight": (*factor_names(prefix + module["name"]), module["scale"])
            for module in skill["lora"]["modules"]
        }
    )


LORA = Kind("lora", "lora", _check, PROOF + ROUTING + QUALITY, _overlay, field_is_weights=True)
