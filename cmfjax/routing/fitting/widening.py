"""What a router is fitted on besides the given prompts, so that it survives real typing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from cmfjax.data import Row, builtin
from cmfjax.data.variants import Variant, fitting_variants, quoted
from cmfjax.routing.descriptors import BACKBONE_CLASS
from cmfjax.routing.evidence import BESIDES_CLASS, quoted_class, variants_class

SKILL_VARIANTS = {False: 1000, True: 2800}
"""By whether the encoder reads them, which is ten times as fast as a small backbone."""
# Without these, the router would learn that whatever is in capitals belongs to the skill.
GENERAL_VARIANTS, _NEAR_MISS_VARIANTS = 600, 250
_QUOTED = 400


class Texts(NamedTuple):
    texts: list[str]
    digests: list[str]

    @classmethod
    def of(cls, variants: Sequence[Variant]) -> "Texts":
        return cls([v.text for v in variants], [v.row.digest for v in variants])


def readable_variants(
    readable: Callable[[str], bool], rows: Sequence[Row], count: int, by_encoder: bool
) -> list[Variant]:
    return [v for v in fitting_variants(rows, count, by_encoder) if readable(v.text)]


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
        count = counts.get(name, _NEAR_MISS_VARIANTS)
        found[variants_class(name)] = Texts.of(readable_variants(readable, own, count, by_encoder))
    if by_encoder:
        # An encoder sees the topic of "Translate this: ...", and hardly what is asked about it.
        found[quoted_class(skill_id)] = Texts.of(quoted(rows[skill_id], _QUOTED))
    taken = {*gating, *(row.digest for own in rows.values() for row in own)}
    left_alone = [
        row
        for row in (*builtin.chit_chat(), *besides)
        if row.digest not in taken and readable(row.prompt)
    ]
    texts = Texts([row.prompt for row in left_alone], [row.digest for row in left_alone])
    return found | {BESIDES_CLASS: texts}
