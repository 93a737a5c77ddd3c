"""A skill's learned schema as a grammar for its whole reply, in llguidance's Lark.

The model keeps the spacing and the order of keys that it learned, which llguidance's own JSON
grammar would fix. Everything has a bound, so that even a poor model's answer ends.
"""

import json
import re
from collections.abc import Callable, Iterable
from itertools import combinations

from cmfjax._io.files import Json
from cmfjax.data.answers import END_THINK, THINK, with_calls
from cmfjax.data.conversations import Request, as_conversation
from cmfjax.data.messages import ToolCall, json_text, signatures
from cmfjax.data.schemas import LETTERS, sources, words_of
from cmfjax.errors import FormatError
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.vocabulary import any_of

_PROBE = '{"zq": 1}'
_INTEGER = r"-?(0|[1-9][0-9]{0,29})"
_SCALARS = {
    "boolean": '("true" | "false")',
    "null": '"null"',
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]{{1,20}})?([eE][+-]?[0-9]{{1,3}})?/",
}
_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})'
_PROSE = r"[^{\[<\s]"
_OPENER = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\]|\S)(.*)", re.DOTALL)
_SPACE = r"SPACE: / |\n[ \t]{0,64}/"
_MOST_TRACKED, _LONGEST_UNKNOWN, _LONGEST_SOURCE = 6, 64, 8000


def reply_grammar(frame: Frame, request: Request, is_special: Callable[[int], bool]) -> str | None:
    """None if the skill learned no schema."""
    if not (frame.habits and (schema := frame.habits.schema)):
        return None
    try:
        return _Writer(frame, request, is_special).reply(schema)
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        raise FormatError("the schema that this skill stores is damaged") from None


class _Writer:
    def __init__(self, frame: Frame, request: Request, is_special: Callable[[int], bool]) -> None:
        assert frame.habits is not None
        self._frame, self._habits, self._is_special = frame, frame.habits, is_special
        self._request = frame.habits.applied(as_conversation(request))
        self._rules: dict[str, str] = {}
        # A value may be copied from the request, however long that is.
        self._given = max(len(message.content) for message in self._request.messages)

    def reply(self, schema: Json) -> str | None:
        habits, options = self._habits, []
        before, after = self._around("zq", ["zq"])
        if schema["json"]:
            options.append(f"{self._value(schema['json'])} {self._text(after)}")
        if schema["text"]:
            options.append(f"/{_PROSE}(?s:.*)/")
        if "words" in schema:
            if self._given > _LONGEST_SOURCE:
                return None
            options.append(self._words(schema["words"]))
        options = [f"{self._text(before)} {option}" for option in options]
        if schema["calls"]:
            tools = {name: self._value(own) for name, own in schema["calls"].items()}
            if not habits.tools and (offered := signatures(self._request.tools)):
                tools = dict.fromkeys(offered, self._anything("object"))
            options.append(
                self._calls(tools, schema["most_calls"], schema.get("preface", 0), before)
            )
        start = f"start: {self._thought() if habits.thinks else ''} {_any(options)}"
        return "\n".join([start, _SPACE, *(f"{n}: {body}" for body, n in self._rules.items())])

    def _thought(self) -> str:
        if self._text(END_THINK).startswith("<["):
            return f"({self._text(THINK)}? /(?s:.*)/ {self._text(END_THINK)} /\\n{{0,2}}/)?"
        self._rules[rf"/(?s:.*){END_THINK.replace('/', '[/]')}/"] = "thought[lazy]"
        return r"thought /\n{0,2}/"

    def _around(self, reply: str, marks: Iterable[str]) -> list[str]:
        """What the frame writes for `reply` before, between and after `marks`, less any thought."""
        text = self._frame.decode(self._frame.encode_reply(reply))
        if self._habits.thinks:
            text = text.rpartition(END_THINK)[2].lstrip("\n")
        return re.split("|".join(map(re.escape, marks)), text)

    def _calls(self, tools: dict[str, str], most: int, preface: int, before: str) -> str:
        """The text before a call's arguments holds its name, and that after them may too."""
        first, later = [], []
        for name, arguments in tools.items():
            probes = [ToolCall(name, _PROBE)] * (2 if most > 1 else 1)
            parts = self._around(with_calls("", probes), [_PROBE])
            first.append(f"{self._text(parts[0])} {arguments}")
            if preface:
                head = self._after_prose(parts[0].removeprefix(before), preface)
                first.append(f"{self._text(before)} {head} {arguments}")
            later.append(f"{self._text(parts[1])} {arguments}")
        more = f"{self._rule(_any(later))}{{0,{2 * most}}}" if most > 1 else ""
        return f"{_any(first)} {more} {self._text(parts[-1])}"

    def _after_prose(self, head: str, longest: int) -> str:
        """Text that ends at the first tag of a call's `head`, so no broken call hides in it."""
        opener, rest = map(self._text, _OPENER.split(head)[1:3])
        prose = f"/{_PROSE}(?s:.{{0,{max(2 * longest + 8, self._given)}}})/"
        if opener.startswith("<["):
            return f"{prose} {opener} {rest}"
        self._rules[f"{prose} {opener}"] = "prose[lazy]"
        return f"prose {rest}"

    def _text(self, text: str) -> str:
        pieces = re.split(f"({any_of(self._frame.vocabulary.added).pattern})", text)

        def piece(part: str) -> str:
            token = self._frame.tokenizer.token_to_id(part)
            return f"<[{token}]>" if token is not None and self._is_special(token) else _quote(part)

        return " ".join(map(piece, filter(None, pieces)))

    def _rule(self, body: str) -> str:
        return self._rules.setdefault(body, f"r{len(self._rules)}")

    def _value(self, schema: Json) -> str:
        if "anyOf" in schema:
            return self._rule(_any(map(self._value, schema["anyOf"])))
        if (kind := schema.get("type")) is None:
            return self._anything(None)
        if kind in _SCALARS:
            return _SCALARS[kind]
        if kind == "string":
            can_copy = schema["copied"] and 0 < self._given <= _LONGEST_SOURCE
            return self._copy() if can_copy else self._string(schema["longest"])
        if "properties" in schema:
            return self._rule(f'"{{" SPACE? {self._pairs(schema)} "}}"')
        if kind == "array":
            item, (opener, closer) = self._value(schema["items"]), "[]"
        else:
            value = self._value(schema["additionalProperties"])
            item, (opener, closer) = _pair(self._string(_LONGEST_UNKNOWN), value), "{}"
        most = max(2 * schema["longest"] + 2, self._given // 2)
        return self._rule(f'"{opener}" SPACE? {self._some(item, most)}? "{closer}"')

    def _string(self, longest: int) -> str:
        return f'/"{_CHARACTER}{{0,{max(2 * longest + 8, self._given)}}}"/'

    def _words(self, fixed: Iterable[str]) -> str:
        word = _any(map(re.escape, sorted({*fixed, *words_of(self._request)}))).replace(" | ", "|")
        gap = f"[^{LETTERS}0-9]"
        return f"/{gap}*({word}({gap}+{word})*{gap}*)?/"

    def _copy(self) -> str:
        """A run of the request's words, with no space around it."""
        escaped = ([json_text(piece)[1:-1] for piece in own] for own in sources(self._request))
        runs = (f"%regex {json.dumps({'substring_chunks': pieces})}" for pieces in escaped)
        return self._rules.setdefault(f'"\\"" ({_any(runs)} & /([^ ](.*[^ ])?)?/) "\\""', "COPY")

    def _anything(self, kind: str | None) -> str:
        return self._rule(f"%json {json.dumps({'type': kind} if kind else {})}")

    def _some(self, item: str, most: int) -> str:
        return f'({item} ("," SPACE? {item}){{0,{most}}} SPACE?)'

    def _pairs(self, schema: Json) -> str:
        pairs = {
            key: self._rule(_pair(_key(key), self._value(own)))
            for key, own in schema["properties"].items()
        }
        required = [key for key in pairs if key in schema["required"]]
        if not pairs:
            return ""
        if schema["order"]:
            return self._in_order([(pairs[key], key in required) for key in schema["order"]])
        # The states double with each required key, so only the first few are tracked.
        needed = [pairs[key] for key in required[:_MOST_TRACKED]]
        free = [pair for pair in pairs.values() if pair not in needed]
        if not needed:
            return f"{self._some(self._rule(_any(free)), len(free))}?"
        return self._in_any_order(needed, free)

    def _in_order(self, pairs: list[tuple[str, bool]]) -> str:
        openings = []
        for place, (pair, is_required) in enumerate(pairs):
            rest = (f'("," SPACE? {p}){"" if needed else "?"}' for p, needed in pairs[place + 1 :])
            openings.append(f"{pair} {' '.join(rest)} SPACE?")
            if is_required:
                return _any(openings)
        return f"{_any(openings)}?"

    def _in_any_order(self, needed: list[str], free: list[str]) -> str:
        other = self._rule(_any(free)) if free else None
        before = f'({other} "," SPACE?){{0,{len(free)}}}' if other else ""
        rules: dict[frozenset[str], str] = {}
        for size in range(1, len(needed) + 1):
            for left in combinations(needed, size):
                rests = (rules.get(frozenset(left) - {pair}) for pair in left)
                ways = (f'{p} "," SPACE? {r}' if r else p for p, r in zip(left, rests, strict=True))
                rules[frozenset(left)] = self._rule(f"{before} {_any(ways)}")
        after = f'("," SPACE? {other}){{0,{len(free)}}}' if other else ""
        return f"{rules[frozenset(needed)]} {after} SPACE?"


def _pair(key: str, value: str) -> str:
    return f'{key} " "? ":" SPACE? {value}'


def _key(key: str) -> str:
    return _any(map(_quote, dict.fromkeys([json_text(key), json.dumps(key)])))


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _any(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
