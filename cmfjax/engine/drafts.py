"""Guessing a sequence's next tokens from its own earlier ones. No guess changes any logit."""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH = 3


def draft(ids: Sequence[int], count: int) -> tuple[int, ...]:
    """What followed the latest earlier occurrence of the longest ending of `ids` that has one."""
    known = np.array(ids)
    ends = np.flatnonzero(known[:-1] == known[-1])
    for back in range(1, min(_LONGEST_MATCH, len(ids))):
        longer = ends[(ends >= back) & (known[ends - back] == known[-1 - back])]
        if not longer.size:
            break
        ends = longer
    # Repeated, since a match near the end means that the text is going round.
    return tuple(np.resize(known[ends[-1] + 1 :], count).tolist()) if ends.size else ()
