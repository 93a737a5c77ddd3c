"""A run's data: read, split, and checked before any long work."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cmfjax._io.files import Json, sha256_file, sha256_json
from cmfjax._numeric.stats import upper95
from cmfjax.data import Row, builtin
from cmfjax.data.conversations import (
    as_conversation,
    context,
    user_turns,
    with_arguments,
    with_system,
)
from cmfjax.data.families import copies_of, families, near_copies
from cmfjax.data.reader import read
from cmfjax.data.responses import without_thinking
from cmfjax.data.rows import distinct, prompt_digest, repeats
from cmfjax.data.splits import refuse_reuse, split
from cmfjax.errors import InputError
from cmfjax.gates.checks.route_eval import MIN_OWN_PROMPTS
from cmfjax.gates.uses import set_digest
from cmfjax.model.chat.habits import Habits
from cmfjax.routing.descriptors import BACKBONE_CLASS
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.fitting.fit import MIN_PROMPTS
from cmfjax.routing.fitting.thresholds import MIN_GENERAL_PROMPTS
from cmfjax.teach.preflight.topics import overlapping_topics
from cmfjax.teach.settings import DataSettings, RouterSettings

_SHARES = {"gate": 0.15, "calibration": 0.10}
NEAR_MISS_SHARES = {"gate": 0.4}
_MIN_TRAIN, _MIN_GENERAL = 10, 50
# Up to this share of the gate may have a context of its own, and counts against recall.
_MOST_UNLEARNED = 0.02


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

    @property
    def taught(self) -> list[Row]:
        return [*self.train, *self.calibration]

    @property
    def gates_on_built_in(self) -> bool:
        return _source(self.general_gate).startswith("built-in")

    @property
    def sets(self) -> dict[str, list[Row]]:
        names = ("train", "calibration", "gate", "general", "general_gate")
        near = ("near_miss", "near_miss_gate") if self.near_miss else ()
        return {name: getattr(self, name) for name in (*names, *near)}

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
                    "source": _source(rows),
                    "split": self._split(name),
                    "prompt_set": set_digest(rows),
                }
                for name, rows in self.sets.items()
            },
            "sha256": self.sha256,
            "repeats": self.repeats(),
            "left_out": {
                name: lines_by_file(getattr(self, name)) for name in ("copies", "too_long")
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
            is_built_in = _source(rows).startswith("built-in")
            origin = "by hash" if is_built_in else "from the sidecar"
            return "the whole file" if self.sha256[name] else origin
        files = {row.file for row in rows}
        whole = sum(row.file in files for own in self.sets.values() for row in own)
        return "the whole file" if len(rows) == whole else f"{len(rows) / whole:.0%} of the file"


def _source(rows: Sequence[Row]) -> str:
    if rows and rows[0].file.startswith("built-in"):
        return "built-in (model-written)"
    return Path(rows[0].file).name if rows else "none"


def read_inputs(
    data: DataSettings, router: RouterSettings, earlier: Evidence, staying: Collection[str] = ()
) -> Inputs:
    """`earlier` is the model's evidence so far, and `staying` the skills to be gated again."""

    def under_system(rows: Sequence[Row]) -> list[Row]:
        thinking = None if data.thinking is None else {"enable_thinking": data.thinking}
        rows = [*map(without_thinking, rows)] if data.thinking is False else rows
        return [
            row.asking(with_arguments(with_system(row.request, data.system), thinking))
            for row in rows
        ]

    unused: dict[str, list[str]] = {}

    def rows_of(path: Path | None, answered: bool = False) -> list[Row]:
        if path is None:
            return []
        columns = data.columns if path == data.examples else data.columns.if_present()
        reading = read(path, columns, answered)
        unused.update({path.name: reading.unused} if reading.unused else {})
        return reading.rows

    given = {"gate": data.gate_examples, "calibration": data.calibration_examples}
    examples = under_system(rows_of(data.examples, answered=True))
    gating = {row.digest for kept in earlier.classes.values() for row in kept.gate_rows}
    # Both are always cut, so that giving one as a file does not move the other.
    parts = split(examples, _SHARES, "train", gating, earlier.used)
    carved = {row.digest for name, path in given.items() if path is None for row in parts[name]}
    train = [row for row in examples if row.digest not in carved]
    gate, calibration = (
        under_system(rows_of(path, answered=True)) if path else parts[name]
        for name, path in given.items()
    )
    gate, follow_up_gate = _set_follow_ups_apart(gate, [*train, *calibration])
    refuse_reuse(gate, {row.digest for row in (*train, *calibration)})
    copies = copies_of([*train, *calibration], gate)
    _require_families(data.examples, "to train on", train, _MIN_TRAIN)
    _require_families(
        given["gate"] or data.examples, "for the gate", without(gate, copies), MIN_OWN_PROMPTS
    )
    _refuse_unlearned(train, gate)

    own = [*examples, *calibration, *gate]
    near = under_system(rows_of(data.near_miss))
    general, general_gate, excluded = _general_sets(
        data, earlier, own, near, rows_of(data.general), rows_of(data.general_gate)
    )
    _require(data.general, "general", general, _MIN_GENERAL, "add some, or use the built-in set")
    remedy = "add some" if data.general_gate else "exclude fewer, or pass --general-gate"
    trials = [general_gate[first] for first, *_ in near_copies(general_gate)]
    _require(data.general_gate, "general, for G3", trials, MIN_GENERAL_PROMPTS, remedy)
    best_possible = upper95(0, len(trials))
    if best_possible > router.false_accept_bound:
        raise InputError(
            f"{len(general_gate)} general gate prompts cannot show a bound below "
            f"{best_possible:.4f}; give more, or raise false_accept_bound"
        )
    fitting = {row.digest for row in (*train, *calibration, *general)}
    near_miss, near_miss_gate = _split_near_misses(data, near, own, earlier.used | fitting)
    fitting |= {row.digest for row in near_miss}
    refuse_reuse([*gate, *general_gate], fitting)
    refuse_reuse([*gate, *general_gate], earlier.used, stored=True)
    for name in staying:
        refuse_reuse(earlier.classes[name].gate_rows, fitting)
    files = ("examples", "calibration_examples", "gate_examples", "general", "general_gate")
    sha256 = {n: (path := getattr(data, n)) and sha256_file(path) for n in (*files, "near_miss")}
    built_in = builtin.general_splits()["calibration"]
    built_in = [row for row in built_in if not builtin.is_excluded(row, data.exclude_general)]
    overlap = overlapping_topics([*train, *calibration], built_in) if router.router_variants else []
    return Inputs(
        train,
        calibration,
        gate,
        general,
        general_gate,
        excluded,
        sha256,
        near_miss,
        near_miss_gate,
        follow_up_gate,
        copies,
        [],
        unused,
        overlap,
        [row for row in built_in if row.src not in overlap] if data.general else [],
        data.exclude_general,
    )


def _set_follow_ups_apart(
    gate: Sequence[Row], taught: Sequence[Row]
) -> tuple[list[Row], list[Row]]:
    """Follow-ups such as "And tomorrow?" recur, so there the conversation must be new."""

    def turns(row: Row) -> tuple[str, ...]:
        return (*map(prompt_digest, user_turns(row.request)), row.digest)

    endings = {row.digest for row in taught if user_turns(row.request)}
    known = {*map(turns, taught)}
    apart = {
        row
        for row in gate
        if user_turns(row.request) and row.digest in endings and turns(row) not in known
    }
    return [row for row in gate if row not in apart], [row for row in gate if row in apart]


def _refuse_unlearned(train: Sequence[Row], gate: Sequence[Row]) -> None:
    """The skill's prompt contract comes from `train`, and would turn such a gate row away."""
    habits = Habits.of(train)
    refused = [(row, why) for row in gate if (why := habits.unseen(as_conversation(row.request)))]
    if len(refused) > _MOST_UNLEARNED * len(gate):
        row, unseen = refused[0]
        raise InputError(f"{row.place} has {unseen}, and no training example does; add some")


def _split_near_misses(
    data: DataSettings, rows: Sequence[Row], own: Sequence[Row], used: set[str]
) -> tuple[list[Row], list[Row]]:
    """Those that the router learns from, and those held out to measure it."""
    if not rows:
        return [], []
    examples = {row.digest: row for row in own}
    for row in rows:
        if row.digest in examples:
            raise InputError(
                f"{row.place}: this near miss is also an example, at "
                f"{examples[row.digest].place}; remove it from one of the two"
            )
    held = {row.digest for row in split(rows, NEAR_MISS_SHARES, "fit", used=used)["gate"]}
    fit, gate = ([r for r in rows if (r.digest in held) == kept] for kept in (False, True))
    _require(data.near_miss, "near misses for the router", fit, MIN_PROMPTS, "add some")
    _require(data.near_miss, "near misses held out", gate, MIN_PROMPTS, "add new ones")
    return fit, gate


def _general_sets(
    data: DataSettings,
    earlier: Evidence,
    skill_rows: Sequence[Row],
    near_misses: Sequence[Row],
    general: list[Row],
    gate: list[Row],
) -> tuple[list[Row], list[Row], list[Row]]:
    """`general` and `gate` are the user's own, or empty."""
    stored = earlier.classes.get(BACKBONE_CLASS)
    if not gate and stored and not _source(stored.gate_rows).startswith("built-in"):
        gate = stored.gate_rows
    own, excluded = {row.digest for row in skill_rows}, []
    near = {row.digest for row in near_misses}
    gating = {row.digest for kept in earlier.classes.values() for row in kept.gate_rows}

    def built_in(part: str, taken: set[str]) -> list[Row]:
        kept = []
        for row in builtin.general_splits()[part]:
            if row.digest in own or builtin.is_excluded(row, data.exclude_general):
                excluded.append(row)
            elif row.digest not in taken and row.digest not in near:
                kept.append(row)
        return kept

    general = general or built_in("calibration", gating | {row.digest for row in gate})
    gate = gate or built_in("gate", earlier.used | {row.digest for row in general})
    return general, gate, excluded


def without(rows: Sequence[Row], unwanted: Iterable[Row]) -> list[Row]:
    dropped = {*unwanted}
    return [row for row in rows if row not in dropped]


def lines_by_file(rows: Iterable[Row]) -> dict[str, list[int]]:
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.line):
        lines[Path(row.file).name].append(row.line)
    return dict(lines)


def _require_families(source: Path, purpose: str, rows: Sequence[Row], least: int) -> None:
    if (count := len(families(distinct(rows)))) < least:
        raise InputError(
            f"{source}: too few examples: {count} different prompts ({purpose}), and {least} are "
            "needed; add examples. Near copies, such as one wording with other numbers, count once "
            "and stay in one split, and the gate takes none that was taught"
        )


def _require(
    source: Path | None, purpose: str, rows: Sequence[Row], least: int, remedy: str
) -> None:
    if (count := len(distinct(rows))) < least:
        raise InputError(
            f"{source or 'the built-in set'}: too few examples: {count} different prompts "
            f"({purpose}), and {least} are needed; {remedy}"
        )
