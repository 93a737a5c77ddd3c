"""Questions about a table's keys, for fitting and gating its router.

The wordings are model-written, in English. The two sets share none, so a gate on one measures
wordings that the router never saw.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from cmfjax.skills.lookup.entries import TableEntry

_FIT = (
    "{key}",
    "What is {key}?",
    "Tell me about {key}.",
    "look up {key}",
    "{key} {field}",
    "What is the {field} of {key}?",
    "what's the {field} for {key}",
    "Give me the {field} of {key}.",
    "I need the facts on {key}.",
    "Can you describe {key}?",
    "What do you know about {key}?",
    "{field} of {key}, please",
    "Which {field} does {key} have?",
    "show me the entry for {key}",
    "Do you know the {field} of {key}?",
    "I'd like some information on {key}.",
    "Find {key} and tell me its {field}.",
    "what is {key}'s {field}",
    "Details for {key}?",
    "Please explain what {key} is.",
    "How would you summarise {key}?",
    "I forgot the {field} of {key}",
)
_GATE = (
    "What can you tell me about {key}?",
    "Could you look up the {field} of {key}?",
    "Remind me of the {field} of {key}.",
    "I'm curious about {key}.",
    "What {field} goes with {key}?",
    "give me the basics on {key}",
    "For {key}, what is the {field}?",
    "Any data on {key}?",
)
_COUNTS = {_FIT: 1200, _GATE: 400}


def make_questions(
    entries: Sequence[TableEntry], keys: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Questions for the fit and for the gate, spread evenly over `keys`."""
    fields, rng = _field_names(entries) or ["description"], np.random.default_rng(0)

    def ask(wordings: tuple[str, ...], count: int) -> list[str]:
        subjects = islice(cycle(rng.permutation(len(keys))), count)
        asked = (
            rng.choice(wordings).format(key=keys[n], field=rng.choice(fields)) for n in subjects
        )
        return list(dict.fromkeys(asked))

    fit, gate = (ask(*pair) for pair in _COUNTS.items())
    return fit, gate


def _field_names(entries: Sequence[TableEntry]) -> list[str]:
    """The cards' fields, and labels such as `weight=` that most cards contain."""
    cards = [card for entry in entries for card in entry.cards.values()]
    labels = Counter(
        name for card in cards for name in set(re.findall(r"\b(\w{1,30})[=:]", card["card"]))
    )
    names = {name for card in cards for name in card["fields"]}
    return sorted(
        name.replace("_", " ")
        for name in names | {n for n, k in labels.items() if 2 * k > len(cards)}
    )
