"""Which field of a card a message asks for, and the excerpt that shows it to the backbone."""

import re
from collections.abc import Mapping

from cmfjax.routing.lookup.words import key_words, stem

# cortiq's fields, in its order: the words that ask for each, and its Russian label.
_STANDARD = {
    "family": ("семейств* family families", "Семейство"),
    "parts": ("части часть частей частям частях частью частями part parts", "Части"),
    "compounds": (
        "веществ* соединен* состав* компонент* ингредиент* "
        "compound* constituent* ingredient* chemical*",
        "Действующие вещества",
    ),
    "safety": (
        "противопоказ* безопас* побочн* опасн* ядовит* токсич* "
        "contraindic* toxic* poison* safety safe risk risks side_effect*",
        "Безопасность",
    ),
    "evidence": (
        "доказ* исследован* evidence study studies research clinical trial trials",
        "Доказательства",
    ),
    "preparations": (
        "форм* препарат* дозиров* preparation* dosage* form forms dose doses",
        "Формы и препараты",
    ),
    "uses": ("примен* use uses used usage", "Применение"),
}
_PATTERNS = {
    name: re.compile(
        " ({}) ".format("|".join(words.split()).replace("*", r"\S*").replace("_", " "))
    )
    for name, (words, _) in _STANDARD.items()
}
_MIN_SENTENCE, _MAX_UNENDED = 12, 240


def asked_field(message: str, fields: Mapping[str, str]) -> str | None:
    """cortiq's choice if the card has it; otherwise the longest other field that is named."""
    words = key_words(message)
    present = [name for name, text in fields.items() if text.strip()]
    standard = next(
        (name for name, p in _PATTERNS.items() if p.search(f" {' '.join(words)} ")), None
    )
    if standard in present:
        return standard

    def stemmed(phrase: list[str]) -> str:
        return f" {' '.join(map(stem, phrase))} "

    own = [name for name in present if name not in _STANDARD and key_words(name)]
    return max(
        (name for name in own if stemmed(key_words(name)) in stemmed(words)), key=len, default=None
    )


def first_sentence(card: str) -> str:
    card = card.strip()
    for end in re.finditer(r"[.!?](?=[ \t\n\f\r]|\Z)", card):
        last_two = card[max(end.start() - 2, 0) : end.start()]
        initial = last_two[-1:].isalpha() and not last_two[:-1].isalnum()
        if end.end() >= _MIN_SENTENCE and not initial:
            return card[: end.end()]
    if len(card) <= _MAX_UNENDED:
        return card
    return re.sub(r"\s+\S*\Z", "", card[:_MAX_UNENDED])


def excerpt(card: str, field: str | None, text: str, lang: str) -> str:
    if field is None:
        return card
    label = (
        _STANDARD[field][1]
        if lang == "ru" and field in _STANDARD
        else field[:1].upper() + field[1:]
    )
    return "\n".join(filter(None, [first_sentence(card), f"{label}: {text.strip()}"]))
