"""A grammar for the values of a schema that a skill learned.

The model keeps the spacing and the order of keys that it learned, which llguidance's own JSON
grammar would fix. Everything has a bound, so that even a poor model's answer ends.
"""

import json
import re
from collections.abc import Iterable
from itertools import combinations

from cmfjax._io.files import Json
from cmfjax.data.conversations import Conversation
from cmfjax.data.messages import json_text
from cmfjax.data.schemas import LETTERS, sources, words_of
from cmfjax.model.chat.lark import Rules, either, in_order, quote

_INTEGER = r"-?(0|[1-9][0-9]{0,29})"
SCALARS = {
    "boolean": '("true" | "false")',
    "null": '"null"',
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]{{1,20}})?([eE][+-]?[0-9]{{1,3}})?/",
}
CHARACTER = r'([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})'
_MOST_TRACKED, _LONGEST_UNKNOWN, LONGEST_SOURCE = 6, 64, 8000


class Learned:
    def __init__(self, rules: Rules, request: Conversation) -> None:
        self._rules, self._request = rules, request
        self.given = max(len(message.content) for message in request.messages)

    def room(self, longest: int) -> int:
        """A value may be copied from the request, however long that is."""
        return max(2 * longest + 8, self.given)

    def value(self, schema: Json) -> str:
        if "anyOf" in schema:
            return self._rules.rule(either(map(self.value, schema["anyOf"])))
        if (kind := schema.get("type")) is None:
            return self.anything(None)
        if kind in SCALARS:
            return SCALARS[kind]
        if kind == "string":
            can_copy = schema["copied"] and 0 < self.given <= LONGEST_SOURCE
            return self._copy() if can_copy else self._string(schema["longest"])
        if "properties" in schema:
            return self._rules.rule(f'"{{" SPACE? {self._pairs(schema)} "}}"')
        if kind == "array":
            item, (opener, closer) = self.value(schema["items"]), "[]"
        else:
            value = self.value(schema["additionalProperties"])
            item, (opener, closer) = _pair(self._string(_LONGEST_UNKNOWN), value), "{}"
        most = max(2 * schema["longest"] + 2, self.given // 2)
        return self._rules.rule(f'"{opener}" SPACE? {self._some(item, most)}? "{closer}"')

    def _string(self, longest: int) -> str:
        return f'/"{CHARACTER}{{0,{self.room(longest)}}}"/'

    def words(self, fixed: Iterable[str]) -> str:
        word = either(map(re.escape, sorted({*fixed, *words_of(self._request)}))).replace(
            " | ", "|"
        )
        gap = f"[^{LETTERS}0-9]"
        return f"/{gap}*({word}({gap}+{word})*{gap}*)?/"

    def _copy(self) -> str:
        """A run of the request's words, with no space around it."""
        escaped = ([json_text(piece)[1:-1] for piece in own] for own in sources(self._request))
        runs = (f"%regex {json.dumps({'substring_chunks': pieces})}" for pieces in escaped)
        return self._rules.rule(f'"\\"" ({either(runs)} & /([^ ](.*[^ ])?)?/) "\\""', "COPY")

    def anything(self, kind: str | None) -> str:
        return self._rules.rule(f"%json {json.dumps({'type': kind} if kind else {})}")

    def _some(self, item: str, most: int) -> str:
        return f'({item} ("," SPACE? {item}){{0,{most}}} SPACE?)'

    def _pairs(self, schema: Json) -> str:
        pairs = {
            key: self._rules.rule(_pair(_key(key), self.value(own)))
            for key, own in schema["properties"].items()
        }
        required = [key for key in pairs if key in schema["required"]]
        if not pairs:
            return ""
        if schema["order"]:
            return in_order(
                [(pairs[key], key in required) for key in schema["order"]], '"," SPACE?', "SPACE?"
            )
        # The states double with each required key, so only the first few are tracked.
        needed = [pairs[key] for key in required[:_MOST_TRACKED]]
        free = [pair for pair in pairs.values() if pair not in needed]
        if not needed:
            return f"{self._some(self._rules.rule(either(free)), len(free))}?"
        return self._in_any_order(needed, free)

    def _in_any_order(self, needed: list[str], free: list[str]) -> str:
        other = self._rules.rule(either(free)) if free else None
        before = f'({other} "," SPACE?){{0,{len(free)}}}' if other else ""
        rules: dict[frozenset[str], str] = {}
        for size in range(1, len(needed) + 1):
            for left in combinations(needed, size):
                rests = (rules.get(frozenset(left) - {pair}) for pair in left)
                ways = (f'{p} "," SPACE? {r}' if r else p for p, r in zip(left, rests, strict=True))
                rules[frozenset(left)] = self._rules.rule(f"{before} {either(ways)}")
        after = f'("," SPACE? {other}){{0,{len(free)}}}' if other else ""
        return f"{rules[frozenset(needed)]} {after} SPACE?"


def _pair(key: str, value: str) -> str:
    return f'{key} " "? ":" SPACE? {value}'


def _key(key: str) -> str:
    return either(map(quote, dict.fromkeys([json_text(key), json.dumps(key)])))
