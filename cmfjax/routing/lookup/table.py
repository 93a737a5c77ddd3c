"""Reading one lookup record: finding a message's key, and the text that answers it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.errors import FormatError
from cmfjax.routing.lookup.candidates import exact_candidates, ngrams
from cmfjax.routing.lookup.fields import asked_field, excerpt
from cmfjax.routing.lookup.words import has_cyrillic, is_strong, key_hash, key_words, stem

MEMORY_TURNS = 6
_MIN_LONE_STEM = 5


@dataclass(frozen=True)
class Match:
    words: list[str]
    entry: int
    exact: bool

    @property
    def key(self) -> str:
        return " ".join(self.words)


@dataclass(frozen=True)
class Hit:
    match: Match
    turn: int
    """How many user turns back the key was found."""
    lang: str
    field: str | None
    answer: str
    excerpt: str

    def to_json(self) -> Json:
        return {
            "lookup_key": self.match.key,
            "lookup_entry": self.match.entry,
            "lookup_lang": self.lang,
            "field": self.field,
            "lookup_match": "exact" if self.match.exact else "stem",
            "lookup_turn": self.turn,
            "lookup_key_words": len(self.match.words),
        }


class Table:
    def __init__(self, file: cmf.CmfFile, skill_id: str) -> None:
        self._where, prefix = f"{file.path}: table {skill_id!r}", f"skill.{skill_id}.lookup"
        self.langs: list[str] = file.skill(skill_id)["lookup"]["langs"]
        self._keyless = file.skill(skill_id)["lookup"].get("keyless")
        hashes, entries = (
            file.raw(f"{prefix}.keys.hash").view("<u8"),
            file.raw(f"{prefix}.keys.entry").view("<u4"),
        )
        self._entries: dict[int, int] = dict(zip(hashes.tolist(), entries.tolist(), strict=True))
        self._offsets, self._text = (
            file.raw(f"{prefix}.entries.off").view("<u8"),
            file.raw(f"{prefix}.text"),
        )

    def find(self, message: str) -> Match | None:
        """The first strong match in `message`, or else its first match of any kind."""
        first = None
        for match in self.matches(message):
            if is_strong(match.words):
                return match
            first = first or match
        return first

    def matches(self, message: str) -> Iterator[Match]:
        for words in exact_candidates(message):
            if (entry := self._entries.get(key_hash(words))) is not None:
                yield Match(words, entry, exact=True)
        for words in ngrams(key_words(message)):
            stems = [stem(word) for word in words]
            entry = self._stems.get(key_hash(stems))
            if entry is not None and (len(stems) > 1 or len(stems[0]) >= _MIN_LONE_STEM):
                yield Match(words, entry, exact=False)

    def answer(self, turns: Sequence[str]) -> Hit | None:
        """The key comes from the latest turn that has one; the field and language from the last."""
        if self._keyless:
            return self._read(Match([], 0, exact=True), 0, turns[-1])
        for back, message in enumerate(reversed(turns[-MEMORY_TURNS:])):
            if match := self.find(message):
                return self._read(match, back, turns[-1])
        return None

    def _read(self, match: Match, turn: int, message: str) -> Hit | None:
        wanted = [
            lang for lang in ("ru" if has_cyrillic(message) else "en", "en") if lang in self.langs
        ]
        for lang in [*wanted[:1], *self.langs]:
            card, fields = self._card(match.entry * len(self.langs) + self.langs.index(lang))
            if any(text.strip() for text in (card, *fields.values())):
                field = asked_field(message, fields)
                text = card if field is None else fields[field]
                return Hit(match, turn, lang, field, text, excerpt(card, field, text, lang))
        return None

    def _slot(self, slot: int) -> str:
        return self._text[self._offsets[slot] : self._offsets[slot + 1]].tobytes().decode()

    def _card(self, slot: int) -> tuple[str, dict[str, str]]:
        try:
            stored = json.loads(self._slot(slot))
            fields = {k: v for k, v in (stored.get("fields") or {}).items() if isinstance(v, str)}
            return str(stored.get("card") or ""), fields
        except (ValueError, AttributeError, RecursionError):
            raise FormatError(f"{self._where}: slot {slot} is not a card") from None

    @cached_property
    def _stems(self) -> dict[int, int]:
        """Only hashes of keys are stored, so their spellings are recovered from the cards."""
        owners = defaultdict(set)
        for slot in range(len(self._offsets) - 1):
            for words in ngrams(key_words(self._slot(slot))):
                if (entry := self._entries.get(key_hash(words))) is not None:
                    owners[key_hash([stem(word) for word in words])].add(entry)
        return {digest: min(entries) for digest, entries in owners.items() if len(entries) == 1}
