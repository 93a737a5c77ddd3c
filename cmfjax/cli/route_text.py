"""Routing in words: the text of `route-eval`, and the warning that `run` shares with it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cmfjax._io.files import Json

if TYPE_CHECKING:
    pass


def route_eval_lines(report: Json) -> Iterator[str]:
    """Every row; then the prompts that went wrong or nearly did; then the counts."""
    for row in report["rows"]:
        source = _one_line(f"{row['lang']}:{row['src']}")
        yield f"{row['index']:4} {'ok  ' if row['ok'] else 'MISS'} {source} | {_outcome(row)}"
    for kind in ("misrouted", "near_threshold"):
        for row in report[kind]:
            place = f"{kind.replace('_', ' ')}, line {row['line']}"
            yield f"{place}: {_outcome(row)}: {row['prompt'][:100]!r}"
    for lang, counts in report["per_lang"].items():
        yield f"language {_one_line(lang)}: {_tally(counts, report['expect'])}"
    for title, key in (("routes", "route_counts"), ("decided by", "decided_by_counts")):
        if report[key]:
            yield f"{title}: " + ", ".join(f"{name} {n}" for name, n in report[key].items())
    judged = len(report["judged_candidates"])
    yield f"{_tally(report, report['expect'])}; candidates judged on these prompts: {judged}"


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _outcome(row: Json) -> str:
    score = "none" if row["score"] is None else f"{row['score']:.4f}"
    return f"to {row['target']}, score {score}"


def _tally(counts: Json, expect: str) -> str:
    went = f"{counts['accepted']} of {counts['n']} went to {expect}"
    return f"{went}; error upper95 {counts['error_upper95']:.4f}"
