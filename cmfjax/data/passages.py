"""Cutting a message into sentences and short lines, such as a greeting or a signature."""

import re

from cmfjax._numeric.integers import ceil_div

# A line break after a long line only wraps a sentence.
_BREAK = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=[。！？])|\n\s*\n|(?<![^\n]{50})\n")
_MOST = 64
FEWEST_OF_A_LETTER = 3


def passages(text: str) -> list[str]:
    """At most 64. If there are more, neighbours are joined."""
    found = [piece.strip() for piece in _BREAK.split(text) if re.search(r"\w", piece)]
    size = ceil_div(max(len(found), 1), _MOST)
    return [" ".join(found[start : start + size]) for start in range(0, len(found), size)]
