"""What a router is fitted on besides the given prompts, so that it survives real typing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from cmfjax.data import Row, builtin
from cmfjax.data.variants import Variant, fitting_variants
from cmfjax.routing.descriptors import BACKBONE_CLASS
from cmfjax.routing.evidence import BESIDES_CLASS, variants_class

SKILL_VARIANTS = {False: 1000, True: 2800}
"""By whether the encoder reads them, which is ten times as fast as a small backbone."""
# Without these, the router would learn that whatever is in capitals belongs to the skill.
GENERAL_VARIANTS, _NEAR_MISS_VARIANTS = 600, 250


class Texts(NamedTuple):
    texts: list[str]
    digests: list[str]


def readable_variants(
    readable: Callable[[str], bool], rows: Sequence[Row], count: int
) -> list[Variant]:
    return [variant for variant in fitting_variants(rows, count) if readable(variant.text)]


def extra_texts(
    readable: Callable[[str], bool],
    skill_id: str,
    by_encoder: bool,
    rows: Mapping[str, Sequence[Row]],
    besides: Sequence[Row],
    gating: Collection[str],
) -> dict[str, Texts]:
    """By the name of their class in the evidence. `gating` holds the digests of gate prompts."""
    counts, found = {skill_id: SKILL_VARIANTS[by_encoder], BACKBONE_CLASS: GENERAL_VARIANTS}, {}
    for name, own in rows.items():
        varied = readable_variants(readable, own, counts.get(name, _NEAR_MISS_VARIANTS))
        found[variants_class(name)] = Texts(
            [v.text for v in varied], [v.row.digest for v in varied]
        )
    taken = {*gating, *(row.digest for own in rows.values() for row in own)}
    left_alone = [
        row
        for row in (*builtin.chit_chat(), *besides)
        if row.digest not in taken and readable(row.prompt)
    ]
    texts = Texts([row.prompt for row in left_alone], [row.digest for row in left_alone])
    return found | {BESIDES_CLASS: texts}
