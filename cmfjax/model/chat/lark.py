"""Writing a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterable

from cmfjax._io.files import Json
from cmfjax.data.messages import check_nesting
from cmfjax.errors import InputError
from cmfjax.model.chat.vocabulary import Vocabulary, any_of

# llguidance follows references on its stack, and a few thousand in a chain end the process.
_MOST_SCHEMA_BYTES, _MOST_REFERENCES = 1 << 16, 256
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else fixed text has one spelling in tokens, and a valid reply in another would be steered away.
_OPTIONS = '%llguidance {"no_forcing": true}'
_SPACE = r"SPACE: / |\n[ \t]{0,64}/"


class Rules:
    def __init__(self, vocabulary: Vocabulary, is_special: Callable[[int], bool]) -> None:
        self._vocabulary, self._is_special = vocabulary, is_special
        self._named: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        rules = (f"{name}: {body}" for body, name in self._named.items())
        return "\n".join([_OPTIONS, f"start: {start}", _SPACE, *rules])

    def rule(self, body: str, prefix: str = "r") -> str:
        """Its name. A `prefix` in capitals makes it a terminal."""
        return self._named.setdefault(body, f"{prefix}{len(self._named)}")

    def text(self, text: str) -> str:
        pieces = re.split(f"({any_of(self._vocabulary.added).pattern})", text)

        def piece(part: str) -> str:
            token = self._vocabulary.tokenizer.token_to_id(part)
            return f"<[{token}]>" if token is not None and self._is_special(token) else quote(part)

        return " ".join(map(piece, filter(None, pieces)))

    def until(self, pattern: str, ending: str) -> str:
        """What the terminal `pattern` matches, up to the first `ending`, and then that."""
        if "<[" in (ending := self.text(ending)):
            return f"{pattern} {ending}"
        name = self._named.setdefault(f"{pattern} {ending}", f"l{len(self._named)}[lazy]")
        return name.removesuffix("[lazy]")

    def schema(self, schema: Json, lenient: bool = False) -> str:
        """A user's JSON schema. If `lenient`, what cannot be enforced is left free."""
        check_schema(schema)
        options = _SPACING | {"lenient": lenient}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def check_schema(schema: Json) -> None:
    check_nesting(schema, "a JSON schema")
    text = json.dumps(schema)
    if len(text) > _MOST_SCHEMA_BYTES or text.count('"$ref"') > _MOST_REFERENCES:
        raise InputError(
            f"a JSON schema may have {_MOST_SCHEMA_BYTES} bytes and {_MOST_REFERENCES} references"
        )


def in_order(pairs: list[tuple[str, bool]], separator: str, after: str = "") -> str:
    """Each of `pairs` once, or not at all unless it is marked as required."""
    openings = []
    for place, (pair, is_required) in enumerate(pairs):
        rest = (f"({separator} {p}){'' if needed else '?'}" for p, needed in pairs[place + 1 :])
        openings.append(f"{pair} {' '.join(rest)} {after}")
        if is_required:
            return either(openings)
    return f"{either(openings)}?" if openings else ""


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
