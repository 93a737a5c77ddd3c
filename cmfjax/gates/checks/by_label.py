"""The quality gate's view of each label, since a good average can hide one that never comes."""

from collections import Counter
from collections.abc import Sequence

from scipy import special

from cmfjax._io.files import Json
from cmfjax.data.labelling import Labelling

_CONFUSIONS_SHOWN = 10
_RISK = 0.025


def table(right: Counter[str], found: Counter[str], wanted: Counter[str]) -> list[Json]:
    """Precision, recall and F1 of everything that was expected or given, commonest first."""
    return [
        {
            "name": name,
            "expected": wanted[name],
            "right": right[name],
            "precision": right[name] / found[name] if found[name] else None,
            "recall": right[name] / wanted[name] if wanted[name] else None,
            "f1": 2 * right[name] / (found[name] + wanted[name]),
        }
        for name in sorted(found | wanted, key=lambda name: (-wanted[name], name))
    ]


def by_label(answers: Sequence[str], expected: Sequence[str], labelling: Labelling | None) -> Json:
    def labels(text: str) -> set[str]:
        return {*labelling.read(text)} if labelling else {text}

    known = set().union(*map(labels, expected), labelling.names if labelling else ())
    pairs = [(labels(e), labels(a) & known) for e, a in zip(expected, answers, strict=True)]
    rows = table(
        Counter(name for wanted, given in pairs for name in wanted & given),
        Counter(name for _, given in pairs for name in given),
        Counter(name for wanted, _ in pairs for name in wanted),
    )
    confused = Counter((e, a) for w, g in pairs for e in sorted(w - g) for a in sorted(g - w))
    return {
        "macro_f1": sum(label["f1"] for label in rows) / len(rows),
        "by_label": rows,
        "confusions": [
            {"expected": wanted, "answer": given, "count": count}
            for (wanted, given), count in confused.most_common(_CONFUSIONS_SHOWN)
        ],
    }


def weak_labels(rows: Sequence[Json], least: float) -> list[Json]:
    """Those whose recall is clearly below `least`. The risk of naming a sound one is shared."""
    asked = [row for row in rows if row["expected"]]
    chance = min(max(least, 0), 1)
    return [
        r for r in asked if special.bdtr(r["right"], r["expected"], chance) < _RISK / len(asked)
    ]
