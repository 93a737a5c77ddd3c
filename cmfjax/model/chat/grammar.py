"""The grammar of a whole reply, from what a client demands and what a skill learned."""

import re
from collections.abc import Callable
from functools import partial

from cmfjax._io.files import Json
from cmfjax.data.answers import with_calls
from cmfjax.data.conversations import Request, as_conversation
from cmfjax.data.messages import ToolCall, parameters
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.model.chat.arguments import Arguments
from cmfjax.model.chat.demands import Demands
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.habits import Habits
from cmfjax.model.chat.lark import Rules, check_schema, either, quote
from cmfjax.model.chat.learned import LONGEST_SOURCE, Learned

_PROBE = ToolCall("zq_tool", '{"zq": 1}')
_ANYTHING, _PROSE = "/(?s:.*)/", r"[^{\[<\s]"
_OPENER = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\]|\S)(.*)", re.DOTALL)
_JSON_PIECE = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)
_MOST_CALLS = 16


def reply_grammar(
    frame: Frame, request: Request, demands: Demands, is_special: Callable[[int], bool]
) -> str | None:
    """None if the reply is free."""
    is_demanded = demands.schema is not None or demands.calls == "required"
    if not is_demanded and (
        demands.begun is not None or not (frame.habits and frame.habits.schema)
    ):
        return None
    try:
        return _Writer(frame, request, demands, Rules(frame.vocabulary, is_special)).reply()
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        if is_demanded:
            raise InputError("the parameters of a tool are no valid JSON schema") from None
        raise FormatError("the schema that this skill stores is damaged") from None


class _Writer:
    def __init__(self, frame: Frame, request: Request, demands: Demands, rules: Rules) -> None:
        self._frame, self._demands, self._rules = frame, demands, rules
        self._habits, whole = frame.habits or Habits(), as_conversation(request)
        self._schema, self._offered = self._habits.schema or {}, parameters(whole.tools)
        self._learned = Learned(rules, self._habits.applied(whole))
        self._thinks = self._habits.thinks if frame.habits else frame.thinks
        self._opened = self._thinks and frame.reader(request).opened

    def reply(self) -> str | None:
        demands, (before, after) = self._demands, self._around("zq", "zq")
        if demands.calls == "required":
            texts = []
        elif demands.schema is not None:
            texts = [self._rules.schema(demands.schema)]
        elif "words" in self._schema and self._learned.given > LONGEST_SOURCE:
            return None
        else:
            texts = [f"{self._rules.text(before)} {own}" for own in self._learned_texts(after)]
        is_wanted = demands.calls != "none" and (demands.schema is None or self._offered)
        tools = self._tools() if is_wanted or not texts else {}
        if not (options := texts + ([self._calls(tools, before)] if tools else [])):
            raise InputError("tool_choice asks for a call of a tool that is not among the tools")
        return self._rules.grammar(f"{self._thought() if self._thinks else ''} {either(options)}")

    def _learned_texts(self, after: str) -> list[str]:
        schema, options = self._schema, []
        if schema["json"]:
            options.append(f"{self._learned.value(schema['json'])} {self._rules.text(after)}")
        if schema["text"]:
            options.append(f"/{_PROSE}(?s:.*)/")
        return options + ([self._learned.words(schema["words"])] if "words" in schema else [])

    def _thought(self) -> str:
        (opening, closing, _), rules = self._frame.think_tags, self._rules
        if self._opened or (self._habits.thinks and "<[" not in rules.text(closing)):
            return rf"{rules.until(_ANYTHING, closing)} /\n{{0,2}}/"
        start = f"({rules.text(opening)}){'?' if self._habits.thinks else ''}"
        return rf"({start} {rules.until(_ANYTHING, closing)} /\n{{0,2}}/)?"

    def _around(self, reply: str, mark: str) -> list[str]:
        """What the frame writes for `reply` around the pattern `mark`, less any thought."""
        text = self._frame.decode(self._frame.encode_reply(reply))
        if self._thinks:
            text = text.rpartition(self._frame.think_tags.closing)[2].lstrip("\n")
        return re.split(mark, text)

    def _tools(self) -> dict[str, str]:
        """The rule for the arguments of each tool that may be called."""
        if (notation := self._frame.dialect.notation) is None:
            raise UnsupportedError("this model writes tool calls in a form that cannot be read")
        is_own = self._schema.get("calls") and (self._habits.tools or not self._offered)
        as_json = self._learned.value if is_own else partial(self._rules.schema, lenient=True)

        def rule(schema: Json) -> str:
            if self._schema.get("calls") and not is_own and notation.arguments_are_json:
                return self._learned.anything("object")
            if not is_own:
                check_schema(schema := {"type": "object", "additionalProperties": False} | schema)
            if notation.arguments_are_json:
                return as_json(schema)
            return Arguments(self._rules, notation, schema, as_json, self._learned.room).rule

        listed = self._schema["calls"] if is_own else self._offered
        return {n: rule(own) for n, own in listed.items() if self._demands.tool in (None, n)}

    def _calls(self, tools: dict[str, str], before: str) -> str:
        """The text before a call's arguments holds its name, and that after them may too."""
        notation, rules, first, later = self._frame.dialect.notation, self._rules, [], []
        assert notation is not None
        most = self._schema.get("most_calls") or _MOST_CALLS * bool(self._frame.dialect.has_several)
        several = most > 1 and not (self._demands.one_call or self._demands.tool)
        probed = self._around(with_calls("", [_PROBE] * (1 + several)), notation.probe)
        for name, arguments in tools.items():
            parts = [part.replace(_PROBE.name, name) for part in probed]
            first.append(f"{self._head(parts[0])} {arguments}")
            if preface := self._schema.get("preface"):
                head = self._after_prose(parts[0].removeprefix(before), preface)
                first.append(f"{rules.text(before)} {head} {arguments}")
            later.append(f"{rules.text(parts[1])} {arguments}")
        more = f"{rules.rule(either(later))}{{0,{2 * most}}}" if several else ""
        return f"{either(first)} {more} {rules.text(parts[-1])}"

    def _head(self, text: str) -> str:
        """The lexer never goes back, so a call that begins as JSON does must be cut as JSON is."""
        if self._demands.schema is not None and text.startswith(("{", "[{")):
            return " ".join(map(quote, _JSON_PIECE.findall(text)))
        return self._rules.text(text)

    def _after_prose(self, head: str, longest: int) -> str:
        """Text that ends at the first tag of a call's `head`, so no broken call hides in it."""
        opener, rest = _OPENER.split(head)[1:3]
        prose = f"/{_PROSE}(?s:.{{0,{self._learned.room(longest)}}})/"
        return f"{self._rules.until(prose, opener)} {self._rules.text(rest)}"
