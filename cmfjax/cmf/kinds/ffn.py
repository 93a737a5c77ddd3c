"""`ffn_replace`: a skill with its own copy of some FFN matrices."""

import re

from cmfjax._io.files import Json
from cmfjax._io.validation import Shape, check
from cmfjax.cmf import schema
from cmfjax.cmf.kinds.kind import (
    PROOF,
    QUALITY,
    ROUTING,
    Contents,
    Entries,
    Kind,
    Overlay,
    check_layers,
    require,
)
from cmfjax.errors import FormatError

_FFN_TENSOR = re.compile(r"model\.layers\.([0-9]{1,9})\.mlp\..+")


class _Override(Shape):
    name: str
    base_hash: schema.Hex64


def _check(contents: Contents, skill: Json, tensors: Entries, earlier: list[Json]) -> None:
    check(list[_Override], skill["overrides"], "overrides")
    arch = contents.header["arch"]
    # No later layer reads the last one's output, so the KV cache stays the backbone's.
    only_last = skill.get("layers") == [arch["num_layers"] - 1] and arch.get("num_loops", 1) == 1
    check_layers(contents, skill, has_layers=True, transparent=only_last)
    names = sorted(override["name"] for override in skill["overrides"])
    require(names == sorted(tensors), "its overrides and its tensors do not pair up")
    touched = set()
    for override in skill["overrides"]:
        name = override["name"]
        trunk, match = contents.entries.get(name), _FFN_TENSOR.fullmatch(name)
        if trunk is None or match is None:
            raise FormatError(f"{name} is not an FFN tensor of the trunk")
        require(tensors[name].shape == trunk.shape, f"{name} must have shape {list(trunk.shape)}")
        if contents.header["genome"]["encoding"] == "f32":
            require(int(override["base_hash"], 16) == trunk.hash, f"{name} has another base")
        touched.add(int(match[1]))
    require(touched == set(skill["layers"]), f"its layers must be {sorted(touched)}")


def _overlay(skill: Json, tensors: Entries) -> Overlay:
    prefix = f"skill.{skill['id']}."
    replaced = {name.removeprefix(prefix): name for name in tensors if name.startswith(prefix)}
    for trunk, name in replaced.items():
        fits = trunk in tensors and tensors[trunk].shape == tensors[name].shape
        require(fits, f"{name} matches no tensor of the backbone")
    return Overlay(replaced)


FFN = Kind("ffn_replace", "overrides", _check, PROOF + ROUTING + QUALITY, _overlay)
