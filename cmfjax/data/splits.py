"""Splitting examples, so that the gate's are new and stand for all of them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from cmfjax.data import responses
from cmfjax.data.answers import written_calls
from cmfjax.data.families import near_copies
from cmfjax.data.rows import Row, normalise, stored_digests
from cmfjax.errors import InputError

Family = list[Row]


def split(
    rows: Sequence[Row],
    shares: Mapping[str, float],
    rest: str,
    gating: Container[str] = (),
    used: Container[str] = (),
) -> dict[str, list[Row]]:
    """Give each named part its share of `rows` and of each answer, and `rest` the others.

    Near copies stay together. Order is kept, and makes no difference to where a row goes.
    The first part is the gate's. It takes the prompts whose digests are `gating` already, and none
    that were `used` to fit something.
    """
    ordered = sorted(rows, key=lambda row: (chance(row.digest), row.response or ""))
    groups = [[ordered[i] for i in group] for group in near_copies(ordered, weighs=True)]
    free = _evenly(groups, responses.is_closed_set(rows))
    part_of: dict[Row, str] = {}

    def holds(family: Family, digests: Container[str]) -> bool:
        own = (digest for row in family for digest in stored_digests(row))
        return bool(digests) and any(digest in digests for digest in own)

    for place, (name, share) in enumerate(shares.items()):
        wanted, offered = round(share * len(rows)), free
        if not place:
            kept = [f for f in groups if holds(f, gating) and not holds(f, used)]
            part_of |= {row: name for family in kept for row in family}
            wanted, offered = wanted - sum(map(len, kept)), [f for f in free if not holds(f, used)]
        for family in offered:
            if family[0] not in part_of and len(family) < 2 * wanted:
                part_of |= dict.fromkeys(family, name)
                wanted -= len(family)
    return {name: [r for r in rows if part_of.get(r, rest) == name] for name in (*shares, rest)}


def chance(text: str) -> float:
    """From 0 to 1. It is not the prompt's digest, by which a file may have been sampled."""
    return int.from_bytes(hashlib.sha256(f"split {text}".encode()).digest()[:6]) / 2**48


def _evenly(groups: Sequence[Family], is_closed: bool) -> list[Family]:
    """In an order of which every stretch has each answer in proportion.

    The last family of each label is left out, so that training sees them all.
    """
    by_answer, placed = defaultdict(list), []
    for family in groups:
        by_answer[Counter(map(_stratum, family)).most_common(1)[0][0]].append(family)
    for answer, own in by_answer.items():
        before, total = 0, sum(map(len, own))
        offset = chance(answer) if len(own) == 1 else 0.25 + chance(answer) / 2
        for family in own[:-1] if is_closed else own:
            placed.append(((before + offset * len(family)) / total, family))
            before += len(family)
    return [family for _, family in sorted(placed, key=lambda pair: pair[0])]


def _stratum(row: Row) -> str:
    [answer] = responses.answers([row])
    return " ".join(call.name for call in written_calls(answer).tool_calls) or normalise(answer)


def refuse_reuse(gate_rows: Iterable[Row], used: Container[str], stored: bool = False) -> None:
    """A gate proves nothing about prompts that this run has fitted on, or a `stored` one."""
    reused = [row for row in gate_rows if any(d in used for d in stored_digests(row))]
    if reused:
        others = f" (and {len(reused) - 1} more)" if len(reused) > 1 else ""
        remedy = (
            " when this model was taught before; remove it from the gate set"
            if stored
            else "; remove it from one of the two sets"
        )
        raise InputError(
            f"{reused[0].place}{others}: the gate prompt {reused[0].prompt[:60]!r} was used in "
            f"training or calibration{remedy}"
        )
