"""`expert_append`: experts that join the backbone's own, so no request is routed to them."""

import math
from dataclasses import dataclass

import numpy as np

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax.cmf.kinds.kind import PROOF, Contents, Entries, Kind, check_layers, require
from cmfjax.cmf.status import Status
from cmfjax.errors import InputError

_MOUNTED = {"active": {Status.ACTIVE}, "all": set(Status) - {Status.RETIRED}, "off": set()}


class _Experts(Shape):
    count: Count
    rank: Count
    shell_quantile: float


def _check(contents: Contents, skill: Json, tensors: Entries, earlier: list[Json]) -> None:
    check(_Experts, skill["experts"], "experts")
    check_layers(contents, skill, has_layers=True)
    arch, experts = contents.header["arch"], skill["experts"]
    moe = arch.get("moe") or {}
    require(moe.get("router_resonance"), "grown experts need a resonance-routed MoE")
    require(skill.get("selection") is None, "grown experts take no selection descriptor")
    require(1 <= experts["count"] <= len(tensors), "its expert count does not fit its tensors")
    require(0 <= experts["shell_quantile"] <= 1, "shell_quantile must lie in [0, 1]")
    expected: dict[str, tuple[int, ...]] = {}
    for layer in skill["layers"]:
        chain = [other for other in earlier if other.get("experts") and layer in other["layers"]]
        follows_retired = any(map(Status.RETIRED.holds, chain))
        require(
            Status.RETIRED.holds(skill) or not follows_retired,
            f"it follows a retired record in layer {layer}",
        )
        bank = f"model.layers.{layer}.mlp.experts"
        shapes: dict[str, tuple[int, ...]] = {"desc.bias": (1,), "desc.shell": (1,)}
        for leaf in ("gate_proj.weight", "up_proj.weight", "down_proj.weight", "desc.mu", "desc.u"):
            if trunk := contents.entries.get(f"{bank}.0.{leaf}"):
                shapes[leaf] = trunk.shape
            require(trunk or leaf == "desc.u", f"the trunk has no {bank}.0.{leaf}")
        basis_size = math.prod(shapes.get("desc.u", (0,)))
        require(experts["rank"] * arch["hidden_size"] == basis_size, "its rank is not the trunk's")
        first = moe["num_experts"] + sum(other["experts"]["count"] for other in chain)
        for index in range(first, first + experts["count"]):
            expected |= {f"{bank}.{index}.{leaf}": shape for leaf, shape in shapes.items()}
    for name in sorted(expected.keys() | tensors.keys()):
        require(name in expected, f"it cannot own {name}")
        require(name in tensors, f"it lacks {name}")
        entry = tensors[name]
        require(entry.shape == expected[name], f"{name} must have shape {list(expected[name])}")
        if name.endswith(("desc.bias", "desc.shell")):
            finite = entry.dtype == "f32" and np.isfinite(contents.payload(entry.name).view("<f4"))
            require(finite, f"{name} must be a finite f32")


EXPERTS = Kind("expert_append", "experts", _check, PROOF)


@dataclass(frozen=True)
class Growth:
    """Which `expert_append` records run, and whether their shells apply."""

    mode: str = "active"
    shell: bool = True

    def __post_init__(self) -> None:
        if self.mode not in _MOUNTED:
            raise InputError(f"unknown growth mode {self.mode!r}; choose {', '.join(_MOUNTED)}")

    def mounted(self, header: Json, layer: int) -> list[tuple[str, str]]:
        """The record and the tensor prefix of each grown expert that runs in `layer`."""
        experts, index = [], (header["arch"].get("moe") or {}).get("num_experts", 0)
        for skill in header.get("skills", []):
            if skill.get("kind") == EXPERTS.name and layer in skill["layers"]:
                bank, count = (
                    f"skill.{skill['id']}.model.layers.{layer}.mlp.experts",
                    skill["experts"]["count"],
                )
                if skill.get("status") in _MOUNTED[self.mode]:
                    experts += [(skill["id"], f"{bank}.{index + n}") for n in range(count)]
                index += count
        return experts
