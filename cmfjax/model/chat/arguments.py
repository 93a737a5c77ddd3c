"""A grammar for a call's arguments, where a model does not write them as JSON."""

from collections.abc import Callable

from cmfjax._io.files import Json
from cmfjax.model.chat.lark import Rules, either, in_order, quote
from cmfjax.model.chat.learned import CHARACTER, SCALARS
from cmfjax.model.chat.notations import Notation, Python, Quoted, types_of

_DEEPEST, _MOST_ITEMS, _LONGEST_UNKNOWN = 6, 256, 4096
_WORDS = SCALARS | {"boolean": '("true" | "false" | "True" | "False")', "null": '("null" | "None")'}
_SINGLE_QUOTED = r"([^'\\\x00-\x09\x0b-\x1f]|\\['\\nt])"
_END_VALUE, _ANY_KEY = "\n</parameter>\n", "/[A-Za-z_][A-Za-z0-9_]{0,63}/"


class Arguments:
    """It holds them to their keys, types and listed values.

    `as_json` gives the rule for a value in JSON, and `room` the bound for a length that was seen.
    """

    def __init__(
        self,
        rules: Rules,
        notation: Notation,
        schema: Json,
        as_json: Callable[[Json], str],
        room: Callable[[int], int],
    ) -> None:
        self._rules, self._notation, self._as_json, self._room = rules, notation, as_json, room
        self._definitions: Json = {k: schema[k] for k in ("$defs", "definitions") if k in schema}
        self._made: dict[tuple[int, int], str] = {}
        self.rule = self._object(schema, 0)

    def _object(self, schema: Json, depth: int) -> str:
        listed, required = schema.get("properties") or {}, schema.get("required") or ()
        is_quoted = isinstance(self._notation, Quoted)
        separator = '","' if is_quoted else '", "' if isinstance(self._notation, Python) else ""
        keys = sorted(listed, key=str.lower) if is_quoted else schema.get("order") or [*listed]
        pairs = [self._pair(quote(key), listed[key], depth) for key in keys]
        if not listed and (values := schema.get("additionalProperties", {})) is not False:
            inside = self._some(self._pair(_ANY_KEY, values, depth), separator, _MOST_ITEMS)
        elif pairs and not is_quoted and schema.get("order", keys) is None:
            inside = self._some(self._rules.rule(either(pairs)), separator, len(pairs))
        else:
            inside = in_order(
                [*zip(pairs, map(required.__contains__, keys), strict=True)], separator
            )
        return self._rules.rule(f'"{{" {inside} "}}"') if is_quoted or depth else inside

    def _some(self, item: str, separator: str, most: int) -> str:
        return f"({item} ({separator} {item}){{0,{most}}})?"

    def _pair(self, key: str, schema: object, depth: int) -> str:
        """`key` is a terminal."""
        if isinstance(self._notation, Quoted | Python):
            own = f'{key} "="' if not depth else f"""("'" {key} "': " | "\\"" {key} "\\": ")"""
            own = f'{key} ":"' if isinstance(self._notation, Quoted) else own
            return self._rules.rule(f"{own} {self._value(schema, depth + 1)}")
        given, opening = self._resolved(schema), f'"<parameter=" {key} ">\\n"'
        if listed := given.get("enum"):
            value = either(quote(str(option)) for option in listed)
        elif "string" in (types := types_of(given)) or not types:
            return self._rules.rule(f"{opening} {self._text(given, _END_VALUE)}")
        elif types <= _WORDS.keys():
            value = either(_WORDS[kind] for kind in sorted(types))
        else:
            value = self._as_json(self._definitions | given)
        return self._rules.rule(f"{opening} {value} {self._rules.text(_END_VALUE)}")

    def _value(self, given: object, depth: int) -> str:
        """Remembered, since references can name one schema many times over."""
        schema = self._resolved(given)
        if not schema or (id(schema), depth) not in self._made:
            self._made[id(schema), depth] = self._rules.rule(either(self._options(schema, depth)))
        return self._made[id(schema), depth]

    def _options(self, schema: Json, depth: int) -> list[str]:
        if depth < _DEEPEST and (options := schema.get("anyOf") or schema.get("oneOf")):
            return [self._value(option, depth + 1) for option in options]
        if (listed := schema.get("enum")) and all(isinstance(value, str) for value in listed):
            quotes = [self._notation.quote] if isinstance(self._notation, Quoted) else "'\""
            return [self._rules.text(q + value + q) for value in listed for q in quotes]
        types = types_of(schema) or {"string", "number", "boolean"}
        return [self._of_type(schema, kind, depth) for kind in sorted(types)]

    def _of_type(self, schema: Json, kind: str, depth: int) -> str:
        if kind in _WORDS:
            return _WORDS[kind]
        if kind == "array":
            item = self._value(schema.get("items") if depth < _DEEPEST else None, depth + 1)
            return f"""("[" {self._some(item, '"," " "?', _MOST_ITEMS)} "]")"""
        if kind == "object":
            return self._object(schema if depth < _DEEPEST else {}, depth)
        if isinstance(notation := self._notation, Quoted):
            return f"{self._rules.text(notation.quote)} {self._text(schema, notation.quote)}"
        some = f"{{0,{self._longest(schema)}}}"
        return f"""(/"{CHARACTER}{some}"/ | /'{_SINGLE_QUOTED}{some}'/)"""

    def _text(self, schema: Json, ending: str) -> str:
        return self._rules.until(f"/(?s:.{{0,{self._longest(schema)}}})/", ending)

    def _longest(self, schema: Json) -> int:
        if "longest" in schema:
            return self._room(schema["longest"])
        return min(schema.get("maxLength", _LONGEST_UNKNOWN), _LONGEST_UNKNOWN)

    def _resolved(self, schema: object) -> Json:
        if isinstance(schema, dict) and isinstance(path := schema.get("$ref"), str):
            place, _, name = path.removeprefix("#/").partition("/")
            schema = self._definitions.get(place, {}).get(name)
        return schema if isinstance(schema, dict) else {}
