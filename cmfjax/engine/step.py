"""A plan as arrays of fixed shapes, which is all that the programs see of the requests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cmfjax._numeric.integers import ceil_div
from cmfjax.engine.scheduler import Plan
from cmfjax.engine.shapes import Shapes
from cmfjax.kernels.paged import Walk

NO_SLOT = -1
# Past the end of any pool, where a write is dropped.
_NOWHERE = 1 << 30


class Step(NamedTuple):
    """All but `walk` are int32 `[groups, tokens]`. A place counts tokens through the whole pool."""

    tokens: Any
    places: Any
    next_places: Any
    """When decoding, those of the tokens that are picked."""
    slots: Any
    """Which adapter each token runs under."""
    seats: Any
    """Whose memory it changes."""
    walk: Walk


def lay_out(plan: Plan, shapes: Shapes, slotted: Sequence[str | None]) -> Step:
    """`slotted` names the lane in each adapter slot."""
    shape = (shapes.rows, 1) if plan.decodes else (shapes.groups, shapes.group_tokens)
    tokens, positions = np.zeros((2, *shape), np.int32)
    owners, slots = np.full((2, *shape), NO_SLOT, np.int32)
    # No two tokens have one place, not even padding, so a GPU may write them in any order.
    nowhere = _NOWHERE + np.arange(tokens.size, dtype=np.int32).reshape(shape)
    places, next_places, seats = nowhere.copy(), nowhere.copy(), nowhere.copy()
    counts, pages_a_block = np.zeros(shape[0], np.int32), shapes.block // shapes.page
    pages = np.zeros((shape[0], shapes.walk * pages_a_block), np.int32)
    starts, block_owners = np.full((2, shape[0], shapes.walk), -2, np.int32)
    for group, spans in enumerate(plan.groups):
        used = 0
        for owner, span in enumerate(spans):
            end, table = span.start + len(span.tokens), np.array(span.pages)
            own, at = (group, slice(used, used + len(span.tokens))), np.arange(span.start, end + 1)
            tokens[own], positions[own], owners[own] = span.tokens, at[:-1], owner
            found = table.take(at // shapes.page, mode="clip") * shapes.page + at % shapes.page
            places[own], next_places[own], seats[own] = found[:-1], found[1:], span.seat
            if span.entry.lane.adapted:
                slots[own] = slotted.index(span.entry.lane.name)
            first, count = counts[group], ceil_div(end, shapes.block)
            seen = table[: shapes.pages_for(end)]
            pages[group, first * pages_a_block :][: len(seen)] = seen
            starts[group, first : first + count] = shapes.block * np.arange(count)
            block_owners[group, first : first + count] = owner
            used, counts[group] = used + len(span.tokens), first + count
    by_block = pages.reshape(shape[0], shapes.walk, pages_a_block)
    arrays: tuple[Any, ...] = positions, owners, counts, by_block, starts, block_owners
    return Step(tokens, places, next_places, slots, seats, Walk(*arrays))
