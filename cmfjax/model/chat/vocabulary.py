"""Text to token ids and back."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import groupby

from tokenizers import Tokenizer

from cmfjax.errors import FormatError, InputError

BREAK = "\ufdd0"
"""A noncharacter. Inside a marker it hides the marker, and `encode_escaped` then removes it."""
_BYTE_TOKEN = "<0x{:02X}>"


class Vocabulary:
    """A tokenizer, and the variants of it that read markers as ordinary characters."""

    def __init__(self, tokenizer_json: bytes) -> None:
        self.json, self.tokenizer = tokenizer_json, _parse(tokenizer_json)
        added = self.tokenizer.get_added_tokens_decoder().values()
        self.added = {token.content: token.special for token in added if token.content.strip()}
        """Whether each added token is special."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.json == other.json

    def __hash__(self) -> int:
        return hash(self.json)

    def encode(self, text: str) -> list[int]:
        return _encode(self.tokenizer, text)

    def encode_plain(self, text: str) -> list[int]:
        """With no added token recognised."""
        return _encode(self._plain if self.has_added(text) else self.tokenizer, text)

    def encode_escaped(self, text: str) -> list[int]:
        """The ids of the text without its breaks, but with no marker where one was broken."""
        return _encode(self._unbreaking if BREAK in text else self.tokenizer, text)

    def has_added(self, text: str) -> bool:
        return any(token in text for token in self.added)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self._whole_characters(ids), skip_special_tokens=False)

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.tokenizer.id_to_token(token) or ""

    @cached_property
    def leading(self) -> str:
        """What the tokenizer itself puts before a text, such as a BOS token."""
        encoded = self.tokenizer.encode("a")
        first_of_text = [*encoded.special_tokens_mask, 0].index(0)
        return "".join(encoded.tokens[:first_of_text])

    def _whole_characters(self, ids: Iterable[int]) -> list[int]:
        """Byte fallback gives up on a whole run of byte tokens if one character in it is cut."""
        bytes_of = self._byte_tokens
        repaired: list[int] = []
        for are_bytes, run in groupby(ids, bytes_of.__contains__):
            if are_bytes:
                text = bytes(bytes_of[token] for token in run).decode(errors="replace")
                repaired += (self._byte_ids[byte] for byte in text.encode())
            else:
                repaired += run
        return repaired

    @cached_property
    def _byte_ids(self) -> list[int]:
        ids = [self.tokenizer.token_to_id(_BYTE_TOKEN.format(byte)) for byte in range(256)]
        return [token for token in ids if token is not None and None not in ids]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {token: byte for byte, token in enumerate(self._byte_ids)}

    @cached_property
    def _plain(self) -> Tokenizer:
        return _parse(json.dumps(json.loads(self.json) | {"added_tokens": []}).encode())

    @cached_property
    def _unbreaking(self) -> Tokenizer:
        # Added tokens are matched before the normaliser runs, unless they ask to be matched after.
        described = json.loads(self.json)
        remove = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [remove, *filter(None, [described.get("normalizer")])]
        described["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in described["added_tokens"]:
            token["normalized"] = False
        return _parse(json.dumps(described).encode())


class TextStream:
    """Ids to text as they arrive. A piece never ends inside a character."""

    def __init__(self, vocabulary: Vocabulary, after: Sequence[int] = ()) -> None:
        # A token's text can depend on the one before it, as a word's leading space does.
        self._decode, self._before, self._waiting = vocabulary.decode, [*after], list[int]()

    def add(self, ids: Iterable[int], final: bool = False) -> str:
        self._waiting += ids
        text = self._decode(self._before + self._waiting)[len(self._decode(self._before)) :]
        if not text or (text.endswith("\ufffd") and not final):
            return ""
        self._before, self._waiting = self._waiting, []
        return text


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` at each place."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _parse(data: bytes) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(data)
    except Exception as error:  # the library raises nothing more specific
        raise FormatError(f"its tokenizer cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end + 20]
        raise InputError(f"the text {near!r} is not valid Unicode") from None
    # The frame carries any BOS token; letting the tokenizer add one too would double it.
    return tokenizer.encode(text, add_special_tokens=False).ids
