"""Which rows of a log may teach, which are held out, and which are not to be trusted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from cmfjax.data import Row, authors, traffic
from cmfjax.data.conversations import context
from cmfjax.data.families import copies_of, near_copies
from cmfjax.data.rows import stored_digests
from cmfjax.data.splits import chance
from cmfjax.data.traffic import Exchange
from cmfjax.improve.subject import Subject
from cmfjax.teach.material import SHARES, Material

# One correction with an unknown label is more often a slip than a new label.
_TO_ADD_A_LABEL = 5
LEFT_OUT = {
    "unconfirmed": "unconfirmed local answers",
    "bad": "marked bad with no correction",
    "unfinished": "with no whole answer",
    "topic": "on other topics or under another context",
    "form": "with an answer that is not of the skill's form",
    "gate": "that a gate already holds",
}


@dataclass(frozen=True)
class Choice:
    first: list[Row]
    """The first version's training rows, less any that people have corrected."""
    learned: list[Row]
    """Traffic of this round and earlier ones, the most trusted first."""
    grown: list[Row]
    new: int
    """How many of `learned` the version in service has not learned; and how many it must forget."""
    left_out: Counter[str]


def choose(subject: Subject, earlier: Material, log: Sequence[Exchange]) -> Choice:
    left_out = Counter[str]()
    offered = [subject.like(earlier.train[0], row) for row in _trusted(subject, log, left_out)]
    withdrawn = {
        (_key(subject.like(earlier.train[0], e.row)), e.row.response)
        for e in log
        if e.good is False
    }
    known = [row for row in earlier.train if row.by in authors.FROM_TRAFFIC]
    # For one request the most trusted answer stands, and of those the latest.
    best: dict[object, Row] = {}
    for row in sorted([*reversed(offered), *known], key=_rank):
        if row.by == authors.CORRECTION or (_key(row), row.response) not in withdrawn:
            best.setdefault(_key(row), row)

    first = [row for row in earlier.train if row.by not in authors.FROM_TRAFFIC]
    given = {_key(row): row.response for row in first}
    corrected = {
        k
        for k, r in best.items()
        if r.by == authors.CORRECTION and given.get(k, r.response) != r.response
    }
    rows = [row for key, row in best.items() if key in corrected or key not in given]
    rows = _outside_every_gate(subject, earlier, rows, left_out)
    held = _held_out(rows, subject.evidence.used, [*first, *earlier.calibration])
    learned = [row for row in rows if row not in held]
    before, after = ({(_key(row), row.response) for row in own} for own in (known, learned))
    grown = [*(earlier.grown or ()), *(row for row in rows if row in held)]
    first = [row for row in first if _key(row) not in corrected]
    return Choice(first, learned, grown, len(before ^ after), left_out)


def _key(row: Row) -> object:
    return context(row.request), row.digest


def _rank(row: Row) -> int:
    return authors.FROM_TRAFFIC.index(row.by)


def _trusted(subject: Subject, log: Sequence[Exchange], left_out: Counter[str]) -> Iterator[Row]:
    answered = []
    for exchange in log:
        if isinstance(found := _answer(exchange), str):
            left_out[found] += 1
        else:
            answered.append((exchange, found))
    topics = subject.topics([row for _, row in answered]) if answered else []
    labelling, others = subject.labelling, subject.lanes.file.skills.keys() - subject.versions
    corrections = {
        row.digest: row.response or "" for _, row in answered if row.by == authors.CORRECTION
    }
    often = Counter(text.casefold() for text in corrections.values())
    for (exchange, row), (is_own, _) in zip(answered, topics, strict=True):
        fits, vouched = subject.has_form(row), exchange.good or exchange.correction
        if row.by == authors.CORRECTION:
            # A person who gives one of its answers says that the request is the skill's.
            is_own |= exchange.answered_by in subject.versions or bool(fits)
            fits = (
                fits or not labelling or often[(row.response or "").casefold()] >= _TO_ADD_A_LABEL
            )
        # Free text shows nothing by its form, so there a request that it declined needs a person.
        is_own &= fits is not None or bool(vouched)
        if not is_own or exchange.answered_by in others or not subject.takes_context(row):
            left_out["topic"] += 1
        elif fits is False:
            left_out["form"] += 1
        else:
            yield replace(row, response=labelling.tidy(row.response or "")) if labelling else row


def _answer(exchange: Exchange) -> Row | str:
    """The row with the response that it could teach, or why it has none."""
    row = exchange.row
    if exchange.correction is not None:
        return replace(row, response=exchange.correction, by=authors.CORRECTION)
    if exchange.good is False or row.response is None:
        return "bad" if exchange.good is False else "unfinished"
    if exchange.answered_by == traffic.FALLBACK:
        return replace(row, by=authors.FALLBACK)
    return replace(row, by=authors.CONFIRMED) if exchange.good else "unconfirmed"


def _outside_every_gate(
    subject: Subject, earlier: Material, rows: Sequence[Row], left_out: Counter[str]
) -> list[Row]:
    """A near copy would take a gate's row out of the count, so it is left out too."""
    frozen = [*earlier.gate, *(earlier.grown or ())]
    others = (row for kept in subject.evidence.classes.values() for row in kept.gate_rows)
    closed = {row.digest for row in (*frozen, *others, *earlier.near_miss, *earlier.calibration)}
    copies = {*copies_of(frozen, rows)}
    free = [row for row in rows if row.digest not in closed and row not in copies]
    left_out["gate"] += len(rows) - len(free)
    return free


def _held_out(rows: Sequence[Row], used: set[str], taught: Iterable[Row]) -> set[Row]:
    """By their prompts alone, with their near copies, and only if nothing was fitted on them."""
    held, copies = set[Row](), {*copies_of([*taught], rows)}
    for group in near_copies(rows, weighs=True):
        family = [rows[index] for index in group]
        is_new = all(used.isdisjoint(stored_digests(row)) and row not in copies for row in family)
        if is_new and chance(min(row.digest for row in family)) < SHARES["gate"]:
            held.update(family)
    return held
