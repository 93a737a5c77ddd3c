"""Reading, splitting and checking a run's data, before any long work."""

from collections.abc import Collection, Sequence
from pathlib import Path

from cmfjax._io.files import sha256_file
from cmfjax._numeric.stats import upper95
from cmfjax.data import Row, builtin
from cmfjax.data.conversations import (
    as_conversation,
    user_turns,
)
from cmfjax.data.families import copies_of, families, near_copies
from cmfjax.data.rows import distinct, prompt_digest
from cmfjax.data.splits import refuse_reuse, split
from cmfjax.errors import InputError
from cmfjax.gates.checks.route_eval import MIN_OWN_PROMPTS
from cmfjax.model.chat.habits import Habits
from cmfjax.routing.descriptors import BACKBONE_CLASS
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.fitting.fit import MIN_PROMPTS
from cmfjax.routing.fitting.thresholds import MIN_GENERAL_PROMPTS
from cmfjax.teach.inputs import Inputs, source_of, without
from cmfjax.teach.material import Material, read_rows
from cmfjax.teach.preflight.topics import overlapping_topics
from cmfjax.teach.settings import DataSettings, RouterSettings

NEAR_MISS_SHARES = {"gate": 0.4}
_MIN_TRAIN, _MIN_GENERAL = 10, 50
# Up to this share of the gate may have a context of its own, and counts against recall.
_MOST_UNLEARNED = 0.02


def read_inputs(
    data: DataSettings,
    router: RouterSettings,
    earlier: Evidence,
    staying: Collection[str] = (),
    material: Material | None = None,
) -> Inputs:
    """`earlier` is the model's evidence so far, and `staying` the skills to be gated again."""
    material = material or Material.read(data, earlier)
    train, calibration, gate = material.train, material.calibration, material.gate
    unused = {**material.unused}
    gate, follow_up_gate = _set_follow_ups_apart(gate, [*train, *calibration])
    refuse_reuse(gate, {row.digest for row in (*train, *calibration)})
    copies = copies_of([*train, *calibration], gate)
    _require_families(data.examples, "to train on", train, _MIN_TRAIN)
    _require_families(
        data.gate_examples or data.examples, "for the gate", without(gate, copies), MIN_OWN_PROMPTS
    )
    _refuse_unlearned(train, gate)

    own, near = [*train, *calibration, *gate, *follow_up_gate], material.near_miss
    users = (read_rows(data, path, False, unused) for path in (data.general, data.general_gate))
    general, general_gate, excluded = _general_sets(data, earlier, own, near, *users)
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
        material.grown,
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
    if not gate and stored and not source_of(stored.gate_rows).startswith("built-in"):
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
