"""The ways in which models write a tool call, and which of them a template has."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import regex

from cmfjax._io.files import Json
from cmfjax.data.messages import ToolCall

Parameters = Mapping[str, Json]
"""The JSON schema of each tool's arguments."""
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]|```(?:json)?"
_NAME = r"(?<name>[\w.-]{1,128}+)"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_PYTHON_STRING = rf"{_STRING}|'(?:[^'\\]++|\\.)*+'"
_OBJECT = rf'(?<body>\{{(?:[^{{}}"]++|{_STRING}|(?&body))*+\}})'
_JSON_WORDS = {"true": True, "false": False, "null": None}
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
# Bounded, so that a run of spaces costs no more than other text.
_SOME = "{0,64}"


@dataclass(frozen=True)
class Notation:
    """`{"name": ..., "arguments": {...}}`, which is read under every template."""

    openers: tuple[str, ...] = ("<tool_call>", "```json", "```", "[TOOL_CALLS]", "<|python_tag|>")
    closers: tuple[str, ...] = ("</tool_call>", "```", "]")
    arguments_are_json: ClassVar = True

    @property
    def core(self) -> str:
        """A pattern for one call, which no text after it can lengthen."""
        return rf'(?=\{{\s*"){_OBJECT}'

    @property
    def probe(self) -> str:
        """A pattern for the arguments `{"zq": 1}`."""
        return r'\{"zq": ?1\}'

    def parts(self, match: regex.Match, parameters: Parameters) -> tuple[object, object]:
        """The name and the arguments."""
        value = json.loads(match["body"])
        return value.get("name"), value.get("arguments", value.get("parameters"))

    def call(self, match: regex.Match, parameters: Parameters) -> ToolCall | None:
        try:
            name, arguments = self.parts(match, parameters)
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            text.encode()  # an escape can spell half a character
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
        is_call = isinstance(name, str) and isinstance(arguments, dict)
        return ToolCall(str(name), text) if is_call else None

    @cached_property
    def first(self) -> regex.Pattern:
        """A call after text, with whatever opens it."""
        return _compiled(rf"(?:{_either(self.openers)}|[\s\[]){_SOME}{self.core}")

    @cached_property
    def later(self) -> regex.Pattern:
        return _compiled(rf"(?:{_either(self.openers)}|[\s\[,]){_SOME}{self.core}")

    @cached_property
    def closer(self) -> regex.Pattern:
        whole = [c for c in self.closers if not any(o.startswith(c) for o in {*self.closers} - {c})]
        return _compiled(rf"[\s,]{_SOME}(?:{_either(whole)})")


@dataclass(frozen=True)
class NameFirst(Notation):
    """`[TOOL_CALLS]name[ARGS]{...}`."""

    head: str = ""

    @property
    def core(self) -> str:
        return self.head + _OBJECT

    def parts(self, match: regex.Match, parameters: Parameters) -> tuple[object, object]:
        return match["name"], json.loads(match["body"])


@dataclass(frozen=True)
class Xml(Notation):
    """`<function=name><parameter=key>value</parameter></function>`, as in Qwen3.5."""

    arguments_are_json: ClassVar = False

    @property
    def core(self) -> str:
        pair = r"<parameter=(?<key>[^<>]++)>(?>(?<value>.*?)</parameter>)\s*+"
        return rf"<function={_NAME}>\s*+(?:{pair})*+</function>"

    @property
    def probe(self) -> str:
        return r"<parameter=zq>\s*1\s*</parameter>\s*"

    def parts(self, match: regex.Match, parameters: Parameters) -> tuple[object, object]:
        schemas = parameters.get(match["name"], {}).get("properties")
        schemas = schemas if isinstance(schemas, dict) else {}
        pairs = zip(match.captures("key"), match.captures("value"), strict=True)
        texts = {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}
        return match["name"], {key: _typed(text, schemas.get(key)) for key, text in texts.items()}


@dataclass(frozen=True)
class Python(Notation):
    """`name(key='value')`, as in LFM2 and OLMo 3."""

    arguments_are_json: ClassVar = False

    @property
    def core(self) -> str:
        return rf"""{_NAME}(?<body>\((?:[^()"']++|{_PYTHON_STRING}|(?&body))*+\))"""

    @property
    def probe(self) -> str:
        return r"zq ?= ?1"

    @cached_property
    def first(self) -> regex.Pattern:
        """Without an opener, it is only code that the text speaks of."""
        own = [opener for opener in self.openers if not opener.startswith("`")]
        own += ["["] * (self.openers == JSON.openers)
        return _compiled(rf"\s{_SOME}(?:{_either(own)})[\s\[]{_SOME}{self.core}")

    def parts(self, match: regex.Match, parameters: Parameters) -> tuple[object, object]:
        # Templates put line breaks into strings as they are.
        escaped = _compiled(_PYTHON_STRING).sub(lambda s: s[0].replace("\n", r"\n"), match["body"])
        call = ast.parse(f"f{escaped}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            return None, None
        return match["name"], {keyword.arg: _literal(keyword.value) for keyword in call.keywords}


@dataclass(frozen=True)
class Quoted(Notation):
    """`call:name{key:QUOTEvalueQUOTE}`, as in Gemma 4 and FunctionGemma."""

    quote: str = ""
    arguments_are_json: ClassVar = False

    @property
    def core(self) -> str:
        quote = regex.escape(self.quote)
        inside = rf"(?>{quote}.*?{quote})|[^{{}}<]++|(?&body)"
        return rf"call:{_NAME}(?<body>\{{(?:{inside})*+\}})"

    @property
    def probe(self) -> str:
        return r"\{zq:1\}"

    def parts(self, match: regex.Match, parameters: Parameters) -> tuple[object, object]:
        def as_python(place: int, piece: str) -> str:
            if place % 2:
                return repr(piece)
            return regex.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda k: f"{k[1].strip()!r}:", piece)

        text = "".join(as_python(*pair) for pair in enumerate(match["body"].split(self.quote)))
        return match["name"], _literal(ast.parse(text, mode="eval").body)


JSON = Notation()


def notation_of(text: str, calls: Sequence[ToolCall]) -> Notation | None:
    """The one in which a template wrote `text` for `calls`, with the tags that it puts around."""
    before, _, rest = text.partition(calls[0].name)
    between, arguments, _ = rest.partition(calls[0].arguments)
    tried = [JSON, Xml(), Python()]
    if quote := regex.search(rf":({_TAG})", rest):
        tried.append(Quoted(quote=quote[1]))
    if arguments:
        tagged = regex.findall(rf"(?s)(?:{_TAG})(?:(?!{_TAG}).)*\Z", before) or [before]
        lead, joint = (_loosely(part, calls[0].id) for part in (tagged[-1], between))
        tried.append(NameFirst(head=lead + _NAME + joint))
    for notation in tried:
        found = [*_compiled(notation.core).finditer(text)]
        read = [notation.call(match, {}) for match in found]
        if read and read == [call._replace(id="") for call in calls[: len(read)]]:
            words = _compiled(rf"{_TAG}|(?:(?!{_TAG})\S)+").findall
            openers = (*(w for w in words(text[: found[0].start()]) if w != "["), *JSON.openers)
            closers = (*words(text[found[-1].end() :]), *JSON.closers)
            return replace(notation, openers=openers, closers=closers)
    return None


def types_of(schema: object) -> set[str]:
    """The JSON types that `schema` names. Empty if it names none."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    found = {*map(str, named if isinstance(named, list) else [named])}
    for key in ("anyOf", "oneOf", "enum"):
        for option in schema[key] if isinstance(schema.get(key), list) else ():
            found |= (
                _TYPE_NAMES.get(type(option), {"string"}) if key == "enum" else types_of(option)
            )
    return found


def _typed(text: str, schema: object) -> object:
    """XML has no quotes, so only the schema tells 7 from "7"."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
    own, allowed = _TYPE_NAMES.get(type(value)), types_of(schema)
    return value if own and (own & allowed or "string" not in allowed) else text


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> object:
    return ast.literal_eval(_JsonWords().visit(node))


def _compiled(pattern: str) -> regex.Pattern:
    return regex.compile(pattern, regex.DOTALL)


def _either(texts: Sequence[str]) -> str:
    return "|".join(map(regex.escape, sorted({*texts}, key=len, reverse=True)))


def _loosely(text: str, call_id: str) -> str:
    """A pattern for `text` with any spacing and any id."""
    words = (regex.escape(word).replace(call_id, r"\w+") for word in text.split())
    return "".join(rf"\s{_SOME}{word}" for word in words) + rf"\s{_SOME}"
