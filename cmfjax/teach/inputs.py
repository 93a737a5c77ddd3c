"""A run's data: read, split, and checked before any long work."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cmfjax.data import Row, builtin, read_examples, read_prompts
from cmfjax.data.rows import distinct
from cmfjax.data.splits import refuse_reuse, split
from cmfjax.errors import InputError
from cmfjax.files import Json, sha256_file, sha256_json
from cmfjax.routing.descriptors import BACKBONE_CLASS
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.thresholds import MIN_GENERAL_PROMPTS
from cmfjax.stats import upper95
from cmfjax.teach.config import TeachConfig

# Fixed places on the hash line, so that giving one split as a file does not move the other.
_SHARES = {"gate": 0.15, "calibration": 0.10}
# Six is the fewest examples on which a paired test can show a skill to be better.
_MIN_TRAIN, _MIN_GATE, _MIN_GENERAL = 10, 6, 50


@dataclass(frozen=True)
class Inputs:
    train: list[Row]
    calibration: list[Row]
    """Skill prompts that only the router sees."""
    gate: list[Row]
    general: list[Row]
    general_gate: list[Row]
    excluded: list[Row]
    """Built-in prompts that were left out as lying inside the skill's topic."""
    sha256: dict[str, str | None]
    """Of each file that the user gave, by setting."""

    @property
    def sets(self) -> dict[str, list[Row]]:
        names = ("train", "calibration", "gate", "general", "general_gate")
        return {name: getattr(self, name) for name in names}

    def digest(self) -> str:
        return sha256_json(
            [[(r.prompt, r.response, r.line) for r in rows] for rows in self.sets.values()]
        )

    def describe(self) -> Json:
        responses = defaultdict(set)
        for row in self.train:
            responses[row.prompt].add(row.response)
        return {
            "sets": {
                name: {"rows": len(rows), "distinct": len(distinct(rows)), "source": _source(rows)}
                for name, rows in self.sets.items()
            },
            "sha256": self.sha256,
            "conflicting_prompts": sum(len(given) > 1 for given in responses.values()),
            "excluded": [{"topic": row.src, "prompt": row.prompt} for row in self.excluded],
        }


def _source(rows: Sequence[Row]) -> str:
    if rows and rows[0].file.startswith("built-in"):
        return "built-in (model-written)"
    return Path(rows[0].file).name if rows else "none"


def read_inputs(config: TeachConfig, earlier: Evidence) -> Inputs:
    """`earlier` is the evidence of the skills that the model already has."""
    given = {"gate": config.gate_examples, "calibration": config.calibration_examples}
    examples = read_examples(config.examples)
    parts = split(examples, _SHARES, "train")
    carved = {row.digest for name, path in given.items() if path is None for row in parts[name]}
    train = [row for row in examples if row.digest not in carved]
    gate, calibration = (
        read_examples(path) if path else parts[name] for name, path in given.items()
    )
    _require(config.examples, "to train on", train, _MIN_TRAIN, "add examples")
    _require(given["gate"] or config.examples, "for the gate", gate, _MIN_GATE, "add examples")

    general, general_gate, excluded = _general_sets(
        config, earlier, [*examples, *calibration, *gate]
    )
    _require(config.general, "general", general, _MIN_GENERAL, "add some, or use the built-in set")
    remedy = "add some" if config.general_gate else "exclude fewer, or pass --general-gate"
    _require(config.general_gate, "general, for G3", general_gate, MIN_GENERAL_PROMPTS, remedy)
    best_possible = upper95(0, len(distinct(general_gate)))
    if best_possible > config.false_accept_bound:
        raise InputError(
            f"{len(general_gate)} general gate prompts cannot show a bound below "
            f"{best_possible:.4f}; give more, or raise false_accept_bound"
        )
    used = earlier.used | {row.digest for row in (*train, *calibration, *general)}
    still_gating = [
        kept.gate_rows for name, kept in earlier.classes.items() if name != BACKBONE_CLASS
    ]
    for rows in (gate, general_gate, *still_gating):
        refuse_reuse(rows, used)
    files = ("examples", "calibration_examples", "gate_examples", "general", "general_gate")
    sha256 = {name: (path := getattr(config, name)) and sha256_file(path) for name in files}
    return Inputs(train, calibration, gate, general, general_gate, excluded, sha256)


def _general_sets(
    config: TeachConfig, earlier: Evidence, skill_rows: Sequence[Row]
) -> tuple[list[Row], list[Row], list[Row]]:
    general = read_prompts(config.general) if config.general else []
    gate = read_prompts(config.general_gate) if config.general_gate else []
    stored = earlier.classes.get(BACKBONE_CLASS)
    if not gate and stored and not _source(stored.gate_rows).startswith("built-in"):
        gate = stored.gate_rows
    own, excluded = {row.digest for row in skill_rows}, []
    gating = {row.digest for kept in earlier.classes.values() for row in kept.gate_rows}

    def built_in(part: str, taken: set[str]) -> list[Row]:
        kept = []
        for row in builtin.general_splits()[part]:
            if row.digest in own or builtin.is_excluded(row, config.exclude_general):
                excluded.append(row)
            elif row.digest not in taken:
                kept.append(row)
        return kept

    general = general or built_in("calibration", gating | {row.digest for row in gate})
    gate = gate or built_in("gate", earlier.used | {row.digest for row in general})
    return general, gate, excluded


def _require(
    source: Path | None, purpose: str, rows: Sequence[Row], least: int, remedy: str
) -> None:
    if (count := len(distinct(rows))) < least:
        raise InputError(
            f"{source or 'the built-in set'}: too few examples: {count} different prompts "
            f"({purpose}), and {least} are needed; {remedy}"
        )
