"""Which pages are free, and which hold a prefix that another prompt can share."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile


def prefix_names(owner: object, ids: Sequence[int], page: int) -> tuple[bytes, ...]:
    """For each whole page of `ids`, a digest of its `owner` and of all the tokens up to its end."""
    digest, names = hashlib.sha256(repr(owner).encode()), []
    for end in range(page, len(ids) + 1, page):
        digest.update(repr(tuple(ids[end - page : end])).encode())
        names.append(digest.digest())
    return tuple(names)


@dataclass(frozen=True)
class Pages:
    idle: tuple[int, ...]
    """Those that no request holds, in the order in which they will be written over."""
    named: Mapping[bytes, int] = field(default_factory=dict)
    """Those that hold a prefix, whether idle or not."""

    def take(
        self, count: int, wanted: Sequence[bytes]
    ) -> "tuple[Pages, tuple[int, ...], int] | None":
        """What is left, `count` pages, and how many of those hold the start of `wanted` already."""
        shared = [self.named[name] for name in takewhile(self.named.__contains__, wanted)]
        kept = set(shared)
        others = (page for page in self.idle if page not in kept)
        fresh = [*islice(others, count - len(shared))]
        if len(shared) + len(fresh) < count:
            return None
        lost = set(fresh)
        named = {name: page for name, page in self.named.items() if page not in lost}
        return Pages(tuple(others), named), (*shared, *fresh), len(shared)

    def naming(self, names: Sequence[bytes], pages: Sequence[int]) -> "Pages":
        new = {
            name: page for name, page in zip(names, pages, strict=False) if name not in self.named
        }
        return Pages(self.idle, {**self.named, **new}) if new else self

    def release(self, pages: Sequence[int], still_held: Collection[int]) -> "Pages":
        """A prefix outlives the pages that nobody can share, and its start outlives its end."""
        freed, named = [page for page in pages if page not in still_held], {*self.named.values()}
        plain = (page for page in freed if page not in named)
        return Pages((*plain, *self.idle, *(p for p in freed[::-1] if p in named)), self.named)
