"""Deciding which entry owns each key, and reporting the keys that are left out."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from cmfjax.errors import InputError
from cmfjax.routing.lookup.words import MAX_KEY_WORDS, key_hash, key_words
from cmfjax.skills.lookup.entries import TableEntry


def assign_keys(
    entries: Sequence[TableEntry], stop_list: Collection[str], on_duplicate: str
) -> tuple[dict[str, int], dict[str, list[str]]]:
    """The entry of each normalised key, and the dropped keys by reason."""
    if on_duplicate not in ("error", "first", "last"):
        raise InputError(f"unknown --on-duplicate {on_duplicate!r}; choose error, first or last")
    stopped = {" ".join(key_words(key)) for key in stop_list}
    owners: dict[str, int] = {}
    dropped = defaultdict(list)
    for index, entry in enumerate(entries):
        for written in entry.keys:
            key = " ".join(words := key_words(written))
            faults = {
                "empty": not words,
                "too_long": len(words) > MAX_KEY_WORDS,
                "stop_listed": key in stopped,
                "repeated": owners.get(key) == index,
                "shared": key in owners,
            }
            fault = next((name for name, applies in faults.items() if applies), None)
            if fault == "shared" and on_duplicate == "error":
                raise InputError(
                    f"the key {key!r} is on lines {entries[owners[key]].line} and {entry.line}; "
                    "remove one, or pass --on-duplicate first or last"
                )
            if fault:
                dropped[fault].append(written)
            if not fault or (fault == "shared" and on_duplicate == "last"):
                owners[key] = index
    if not owners:
        raise InputError(
            f"no key is usable: each needs 1 to {MAX_KEY_WORDS} words, off the stop list"
        )
    return _without_collisions(owners), dict(dropped)


def _without_collisions(owners: dict[str, int]) -> dict[str, int]:
    by_hash: dict[int, str] = {}
    for key, entry in owners.items():
        earlier = by_hash.setdefault(key_hash(key.split()), key)
        if owners[earlier] != entry:
            raise InputError(
                f"the keys {earlier!r} and {key!r} have one hash64; reword one of them"
            )
    return {key: owners[key] for key in by_hash.values()}
