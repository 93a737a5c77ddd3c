"""What a kind of record must say about itself, and the rules that the kinds share."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax.cmf.directory import Entry
from cmfjax.cmf.genome import binding
from cmfjax.cmf.status import Status
from cmfjax.errors import FormatError, UnsupportedError

Entries: TypeAlias = Mapping[str, Entry]
PROOF, ROUTING, QUALITY = ("g1", "g2"), ("g3_false_accepts", "g3_recall"), ("quality",)


@dataclass(frozen=True)
class Contents:
    header: Json
    entries: Entries
    payload: Callable[[str], np.ndarray]


@dataclass(frozen=True)
class Overlay:
    """How a skill's lane differs from the backbone, by the names of the trunk's tensors."""

    replaced: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The skill's tensor that runs in each one's place."""
    adapted: Mapping[str, tuple[str, str, float]] = dataclasses.field(default_factory=dict)
    """The skill's tensors A and B, and the scale of the `B @ A` that is added to each."""


@dataclass(frozen=True)
class Kind:
    name: str
    field: str
    """The key of a record that this kind must have, and no other may."""
    check: Callable[[Contents, Json, Entries, list[Json]], None]
    """Given the file, the record, its tensors by their short names, and the records before it."""
    gates: tuple[str, ...]
    """Those that must pass before a record becomes active."""
    overlay: Callable[[Json, Entries], Overlay] | None = None
    """Its lane, from the record and the file's tensors. None if it has no lane of its own."""
    check_new: Callable[[Contents, Json], None] | None = None
    """Rules that only writers enforce."""
    field_is_weights: bool = False
    """Whether `field` changes its answers as tensors do, so that a gate must be tied to it."""

    @property
    def routed(self) -> bool:
        return set(ROUTING) <= set(self.gates)

    def new_record(
        self, header: Json, skill_id: str, first_layer: int | None, **own: object
    ) -> Json:
        """A record in quarantine, bound to the genome of `header`."""
        common = {"id": skill_id, "kind": self.name, "bound": binding(header)}
        effect = state_effect(first_layer)
        return common | {"state_effect": effect, "status": Status.QUARANTINE.value} | own


def state_effect(first_layer: int | None) -> Json:
    """What a record does to the KV cache. `first_layer` is None if it changes no layer."""
    switch = "transparent" if first_layer is None else "sequence_start"
    return {"first_affected_layer": first_layer or 0, "switch": switch, "state_bytes_added": 0}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


class _Versioned(Shape):
    version: Count


def check_version(stored: object, key: str, owner: str, newest: int) -> None:
    """Before the shape, so that a later format is not called a damaged one."""
    if not 1 <= (version := check(_Versioned, stored, key).version) <= newest:
        raise UnsupportedError(f"{owner} has {key} version {version}; upgrade cmfjax")


def check_layers(
    contents: Contents, skill: Json, has_layers: bool, transparent: bool = False
) -> None:
    """The `layers` and the `state_effect` must agree. `transparent` allows that switch too."""
    layers, effect = skill.get("layers", []), skill["state_effect"]
    require(len(set(layers)) == len(layers), "it lists a layer twice")
    require(
        max(layers, default=-1) < contents.header["arch"]["num_layers"], "a layer is out of range"
    )
    require(bool(layers) == has_layers, f"it must have {'some' if has_layers else 'no'} layers")
    wanted = state_effect(min(layers, default=None))
    first, switches = (
        wanted["first_affected_layer"],
        [wanted["switch"], *["transparent"] * transparent],
    )
    require(
        effect["first_affected_layer"] == first
        and effect["switch"] in switches
        and not effect.get("state_bytes_added"),
        f"its state_effect must be layer {first}, {' or '.join(switches)}, 0 bytes",
    )
