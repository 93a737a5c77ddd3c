"""Keys as `cmf-key-v2` spells them: normalised, hashed and stemmed."""

import unicodedata

from cmfjax.cmf import hash64

MAX_KEY_WORDS = 4
_INVISIBLE = frozenset([0xAD, 0xFEFF, *range(0x200B, 0x2010), *range(0x2060, 0x2065)])
# Unicode counts these enclosed letters as alphabetic, and Python does not.
_ENCLOSED_LETTERS = ((0x24B6, 0x24E9), (0x1F130, 0x1F149), (0x1F150, 0x1F169), (0x1F170, 0x1F189))
# Longest first.
_RUSSIAN_ENDINGS = (  # noqa: SIM905
    "ого его ому ему ыми ими ами ями ая яя ой ей ий ый ое ее ые ых их ую юю ою ею ам ям ах ях "
    "ом ем ым им ов ев ии ия ие ье ья ью а я ы и у ю о е ь й"
).split()


def _is_mark(char: str) -> bool:
    return unicodedata.category(char)[0] == "M"


def _is_number(char: str) -> bool:
    return unicodedata.category(char)[0] == "N"


def _is_alphabetic(char: str) -> bool:
    enclosed = any(low <= ord(char) <= high for low, high in _ENCLOSED_LETTERS)
    return char.isalpha() or unicodedata.category(char) == "Nl" or enclosed


def _is_accented_latin(char: str) -> bool:
    return "\u00c0" <= char <= "\u024f" or "\u1e00" <= char <= "\u1eff"


def is_latin(char: str) -> bool:
    return char.isalpha() and (char.isascii() or _is_accented_latin(char))


def has_cyrillic(text: str) -> bool:
    return any("\u0400" <= char <= "\u052f" for char in text)


def key_words(text: str) -> list[str]:
    """Lower-case words of letters and digits, with the accents of Latin letters removed."""
    folded = []
    for char in unicodedata.normalize("NFC", text):
        if ord(char) not in _INVISIBLE:
            parts = unicodedata.normalize("NFD", char) if _is_accented_latin(char) else char
            # One character at a time: a whole string would turn a final Σ into ς.
            folded += [lower for part in parts for lower in part.lower() if not _is_mark(lower)]
    return "".join(c if _is_alphabetic(c) or _is_number(c) else " " for c in folded).split()


def key_hash(words: list[str]) -> int:
    return hash64(" ".join(words).encode())


def is_strong(words: list[str]) -> bool:
    """Whether a key is specific enough to take a request from the backbone."""
    return not any(map(_is_number, "".join(words))) and sum(len(word) >= 3 for word in words) >= 2


def stem(word: str) -> str:
    if not all(map(_is_alphabetic, word)):
        return word
    if has_cyrillic(word):
        endings = (e for e in _RUSSIAN_ENDINGS if word.endswith(e) and len(word) - len(e) >= 3)
        ending = next(endings, None)
        return word if ending is None else stem(word.removesuffix(ending))
    if len(word) < 5:
        return word
    if word.endswith("ies") and len(word) >= 7:
        return word[:-2]
    if word.endswith(("sses", "xes", "zes", "ches", "shes")) and len(word) >= 6:
        return word[:-2]
    if word.endswith("s") and not word.endswith(("ss", "us", "is")):
        return word[:-1]
    return word[:-1] + "i" if word.endswith("y") else word
