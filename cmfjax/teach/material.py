"""A skill's own examples, in their parts. The sidecar keeps them for its next version."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.data.conversations import with_arguments, with_system
from cmfjax.data.exchange import row_from_json, row_to_json
from cmfjax.data.reader import read
from cmfjax.data.responses import without_thinking
from cmfjax.data.splits import split
from cmfjax.routing.evidence import Evidence
from cmfjax.teach.settings import DataSettings
from cmfjax.teach.teacher.lessons import Teacher

SHARES = {"gate": 0.15, "calibration": 0.10}
_PARTS = ("train", "calibration", "gate", "near_miss", "grown")


@dataclass(frozen=True)
class Material:
    train: list[Row]
    calibration: list[Row]
    gate: list[Row]
    near_miss: list[Row]
    grown: list[Row] | None = None
    """For a next version: held-out traffic, on which it is compared with the last."""
    unused: dict[str, list[str]] = field(default_factory=dict)
    """The columns that were not read, by the name of their file."""

    @classmethod
    def read(
        cls, data: DataSettings, earlier: Evidence, teacher: Teacher | None = None
    ) -> "Material":
        unused: dict[str, list[str]] = {}

        def rows_of(path: Path | None, answered: bool | None) -> list[Row]:
            return under_settings(data, read_rows(data, path, answered, unused))

        answered = None if teacher else True
        examples, gate, calibration = (
            rows_of(path, answered)
            for path in (data.examples, data.gate_examples, data.calibration_examples)
        )
        used, near_miss = earlier.used, rows_of(data.near_miss, False)
        if teacher:
            examples = teacher.examples(examples, [*gate, *calibration, *near_miss])
            gate, calibration = teacher.answer(gate), teacher.answer(calibration)
            used |= teacher.has_seen
        gating = {row.digest for kept in earlier.classes.values() for row in kept.gate_rows}
        # Both are always cut, so that giving one as a file does not move the other.
        parts = split(examples, SHARES, "train", gating, used)
        given = {"gate": gate, "calibration": calibration}
        carved = {row.digest for name in given if not given[name] for row in parts[name]}
        train = [row for row in examples if row.digest not in carved]
        held = calibration or parts["calibration"], gate or parts["gate"]
        return cls(train, *held, near_miss, unused=unused)

    def to_json(self) -> Json:
        return {name: [*map(row_to_json, getattr(self, name) or ())] for name in _PARTS}

    @classmethod
    def from_json(cls, stored: Json) -> "Material":
        train, calibration, gate, near, grown = ([*map(row_from_json, stored[n])] for n in _PARTS)
        return cls(train, calibration, gate, near, grown)


def read_rows(
    data: DataSettings, path: Path | None, answered: bool | None, unused: dict[str, list[str]]
) -> list[Row]:
    """Adds the file's unread columns to `unused`."""
    if path is None:
        return []
    reading = read(
        path, data.columns if path == data.examples else data.columns.if_present(), answered
    )
    unused |= {path.name: reading.unused} if reading.unused else {}
    return reading.rows


def under_settings(data: DataSettings, rows: Sequence[Row]) -> list[Row]:
    thinking = None if data.thinking is None else {"enable_thinking": data.thinking}
    rows = [*map(without_thinking, rows)] if data.thinking is False else rows
    return [r.asking(with_arguments(with_system(r.request, data.system), thinking)) for r in rows]
