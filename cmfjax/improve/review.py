"""A sheet of the requests that are most worth a person's time, and reading it back."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from cmfjax._io.files import Json, StrPath, refuse_existing
from cmfjax.data import Columns, traffic
from cmfjax.data.columns import column_name
from cmfjax.data.records import read_records
from cmfjax.data.traffic import Exchange, Feedback, read_traffic
from cmfjax.data.values import as_text, is_blank
from cmfjax.data.writing import Table, check_suffix, write_table
from cmfjax.errors import InputError
from cmfjax.improve.subject import Subject
from cmfjax.routing import Decision

_WHY = (
    "marked bad",
    "the skill is sure of another answer",
    "declined, and no fallback answered",
    "answered with little confidence",
    "only a fallback has answered",
)
_SURE, _VERDICTS = 0.5, dict.fromkeys(("y", "yes", "true", "1", "x", "ok"), True)
_VERDICTS |= dict.fromkeys(("n", "no", "false", "0"), False)


def write_review(file: StrPath, skill: str, log: StrPath, out: StrPath, rows: int = 100) -> int:
    """Write the sheet, and return how many requests it lists. Each kind gets its turn."""
    check_suffix(Path(out))
    refuse_existing(out, overwrite=False)
    subject, every = Subject.of(file, skill), read_traffic(Path(log)).values()
    settled = {e.row.digest for e in every if e.correction or e.good}
    settled |= {row.digest for kept in subject.evidence.classes.values() for row in kept.gate_rows}
    latest = {e.row.digest: e for e in sorted(every, key=lambda e: e.good is False)}
    waiting = [exchange for digest, exchange in latest.items() if digest not in settled]
    times, ranked = Counter(exchange.row.digest for exchange in every), []
    topics = subject.topics([exchange.row for exchange in waiting]) if waiting else []
    for exchange, (is_own, decision) in zip(waiting, topics, strict=True):
        if is_own or exchange.answered_by in subject.versions:
            kind, doubt = _worth(subject, exchange, decision)
            ranked.append((kind, -doubt * times[exchange.row.digest], exchange.id, exchange))
    if not ranked:
        raise InputError(f"{log} has no request for {subject.id!r} that is still to be reviewed")
    turns, places = Counter[int](), []
    for kind, _, _, exchange in sorted(ranked):
        turns[kind] += 1
        places.append((turns[kind] * kind, kind, exchange))
    chosen = [_line(kind, e) for _, kind, e in sorted(places, key=lambda place: place[:2])[:rows]]
    blank = [None] * len(chosen)
    write_table(Table("json", "", chosen), {"good": blank, "response": blank}, Path(out))
    return len(chosen)


def _worth(subject: Subject, exchange: Exchange, decision: Decision) -> tuple[int, float]:
    """Its place in `_WHY`, and how likely a person is to change it."""
    choice = decision.choice
    # A skill that generates has no confidence, but the router knows how unusual a request is.
    doubt = 1 - choice.confidence if choice else decision.novelty
    if exchange.good is False:
        return 0, 1
    if exchange.answered_by != traffic.FALLBACK:
        return 3 if exchange.answered_by in subject.versions else 2, doubt
    said = subject.labelling and subject.labelling.tidy(exchange.row.response or "")
    if choice and choice.label != said and choice.confidence > _SURE:
        return 1, choice.confidence
    return 4, doubt


def _line(kind: int, exchange: Exchange) -> Json:
    return {
        "id": exchange.id,
        "why": _WHY[kind],
        "prompt": exchange.row.prompt,
        "given": exchange.row.response,
        "by": (exchange.answered_by or "").removeprefix("@"),
    }


def reviewed(sheet: Path, log: Mapping[str, Exchange]) -> dict[str, Exchange]:
    """`log`, with what the sheet's `response` and `good` columns say."""
    found = dict(log)
    for line, record in read_records(sheet, Columns()):
        cells = {column_name(k): v for k, v in record.items()} if isinstance(record, dict) else {}
        name, response, good = (
            "" if is_blank(value := cells.get(key)) else as_text(value, key).strip()
            for key in ("id", "response", "good")
        )
        if name not in found:
            raise InputError(f"{sheet} line {line}: the log has no reply with the id {name!r}")
        if response or good:
            verdict = {"good": _VERDICTS.get(good.casefold())}
            try:
                said = Feedback(id=name, **({"response": response} if response else verdict))
            except ValidationError:
                raise InputError(f"{sheet} line {line}: good must be yes or no") from None
            found[name] = found[name].after(said)
    return found
