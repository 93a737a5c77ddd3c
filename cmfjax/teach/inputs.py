"""A run's data, and what its report says of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cmfjax._io.files import Json, sha256_json
from cmfjax.data import Row
from cmfjax.data.authors import count_authors
from cmfjax.data.conversations import (
    context,
)
from cmfjax.data.rows import distinct, repeats
from cmfjax.gates.uses import set_digest
from cmfjax.teach.material import Material


@dataclass(frozen=True)
class Inputs:
    train: list[Row]
    calibration: list[Row]
    """Examples that fit the router and choose the state to keep, but get no gradient."""
    gate: list[Row]
    general: list[Row]
    general_gate: list[Row]
    excluded: list[Row]
    """Built-in prompts that were left out as lying inside the skill's topic."""
    sha256: dict[str, str | None]
    """Of each file that the user gave, by setting."""
    near_miss: list[Row] = field(default_factory=list)
    near_miss_gate: list[Row] = field(default_factory=list)
    follow_up_gate: list[Row] = field(default_factory=list)
    """New conversations that end in a message of training. They measure only follow-ups."""
    copies: list[Row] = field(default_factory=list)
    """Those of `gate` that count in no score, as near copies of what is taught."""
    too_long: list[Row] = field(default_factory=list)
    """Rows that are left out, as they do not fit the model."""
    unused: dict[str, list[str]] = field(default_factory=dict)
    """The columns that were not read, by the name of their file."""
    overlap: list[str] = field(default_factory=list)
    """Built-in topics that read like the skill's, and were not excluded."""
    besides: list[Row] = field(default_factory=list)
    """Built-in prompts that the router leaves alone too, if the general ones are the user's."""
    exclusions: tuple[str, ...] = ()
    """The topics and words by which built-in prompts were left out."""
    grown: list[Row] | None = None
    """As in `Material`."""

    @property
    def material(self) -> Material:
        gate, near = [*self.gate, *self.follow_up_gate], [*self.near_miss, *self.near_miss_gate]
        return Material(self.train, self.calibration, gate, near, self.grown)

    @property
    def taught(self) -> list[Row]:
        return [*self.train, *self.calibration]

    @property
    def gates_on_built_in(self) -> bool:
        return source_of(self.general_gate).startswith("built-in")

    @property
    def sets(self) -> dict[str, list[Row]]:
        names = ("train", "calibration", "gate", "general", "general_gate")
        near = ("near_miss", "near_miss_gate") if self.near_miss else ()
        return {
            name: getattr(self, name) for name in (*names, *near, *["grown"] * bool(self.grown))
        }

    def digest(self) -> str:
        return sha256_json(
            [
                [(context(r.request), r.prompt, r.response, r.line) for r in rows]
                for rows in [*self.sets.values(), *filter(None, [self.follow_up_gate])]
            ]
        )

    def describe(self) -> Json:
        return {
            "sets": {
                name: {
                    "rows": len(rows),
                    "distinct": len(distinct(rows)),
                    "source": source_of(rows),
                    "authors": count_authors(row for row in rows if row.response is not None),
                    "split": self._split(name),
                    "prompt_set": set_digest(rows),
                }
                for name, rows in self.sets.items()
            },
            "sha256": self.sha256,
            "repeats": self.repeats(),
            "left_out": {
                name: _lines_by_file(getattr(self, name)) for name in ("copies", "too_long")
            },
            "unused_columns": self.unused,
            "overlapping_topics": self.overlap,
            "excluded": [{"topic": row.src, "prompt": row.prompt} for row in self.excluded],
        }

    def repeats(self) -> list[Json]:
        """For each file of examples that has any: its repeated rows and its conflicts."""
        by_file = defaultdict(list)
        for row in (*self.train, *self.calibration, *self.gate):
            by_file[Path(row.file).name].append(row)
        found = {name: repeats(rows) for name, rows in by_file.items()}
        return [
            {"file": name, "repeated_rows": repeated, "conflicting_lines": conflicts}
            for name, (repeated, conflicts) in found.items()
            if repeated or conflicts
        ]

    def _split(self, name: str) -> str:
        """How the set was taken from its source."""
        rows = self.sets[name]
        if name.startswith("general"):
            is_built_in = source_of(rows).startswith("built-in")
            origin = "by hash" if is_built_in else "from the sidecar"
            return "the whole file" if self.sha256[name] else origin
        files = {row.file for row in rows}
        whole = sum(row.file in files for own in self.sets.values() for row in own)
        return "the whole file" if len(rows) == whole else f"{len(rows) / whole:.0%} of the file"


def source_of(rows: Sequence[Row]) -> str:
    if rows and rows[0].file.startswith("built-in"):
        return "built-in (model-written)"
    return ", ".join(dict.fromkeys(Path(row.file).name for row in rows)) or "none"


def without(rows: Sequence[Row], unwanted: Iterable[Row]) -> list[Row]:
    dropped = {*unwanted}
    return [row for row in rows if row not in dropped]


def _lines_by_file(rows: Iterable[Row]) -> dict[str, list[int]]:
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.line):
        lines[Path(row.file).name].append(row.line)
    return dict(lines)
