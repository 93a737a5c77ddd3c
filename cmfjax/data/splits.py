"""Splits by hash of the normalised prompt, so that a row stays put as the data grows."""

from collections.abc import Container, Iterable, Mapping

from cmfjax.data.rows import Row, stored_digests
from cmfjax.errors import InputError


def split(rows: Iterable[Row], shares: Mapping[str, float], rest: str) -> dict[str, list[Row]]:
    """Give each named part about its share of `rows`, and `rest` the others. Order is kept."""
    parts: dict[str, list[Row]] = {name: [] for name in (*shares, rest)}
    for row in rows:
        position, part = int(row.digest[:13], 16) / 16**13, rest
        for name, share in shares.items():
            if position < share:
                part = name
                break
            position -= share
        parts[part].append(row)
    return parts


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
