"""The phrases of a message that could be keys, in the order that they are tried."""

import re
from collections.abc import Iterator
from itertools import pairwise

from cmfjax.routing.lookup.words import MAX_KEY_WORDS, is_latin, key_words


def ngrams(words: list[str]) -> Iterator[list[str]]:
    """Longest first, then leftmost."""
    for size in range(MAX_KEY_WORDS, 0, -1):
        yield from (words[start : start + size] for start in range(len(words) - size + 1))


def exact_candidates(message: str) -> Iterator[list[str]]:
    """Latin names in parentheses, then binomials such as `Abies alba`, then every phrase."""
    for group in _parenthesised(message):
        for text in dict.fromkeys([group.rpartition("(")[2], group]):
            words = key_words(text)
            if 1 <= len(words) <= MAX_KEY_WORDS and all(map(is_latin, "".join(words))):
                yield words
    for genus, species in pairwise(map(_trim_to_latin, message.split())):
        if re.fullmatch("Aaa+ aaa+(-aa+)?", _letter_cases(f"{genus} {species}")):
            yield key_words(f"{genus} {species}")
    yield from ngrams(key_words(message))


def _parenthesised(message: str) -> Iterator[str]:
    return (part.partition("(")[2] for part in message.split(")")[:-1] if "(" in part)


def _trim_to_latin(token: str) -> str:
    latin = [index for index, char in enumerate(token) if is_latin(char)]
    return token[latin[0] : latin[-1] + 1] if latin else ""


def _letter_cases(text: str) -> str:
    """`A` or `a` for each Latin letter; other characters stay."""
    return "".join(
        "A" if is_latin(c) and c.isupper() else "a" if is_latin(c) and c.islower() else c
        for c in text
    )
