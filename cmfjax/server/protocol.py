"""OpenAI's request bodies. A parameter that matters is followed, or refused by name."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cmfjax._io.files import Json
from cmfjax.data import Conversation
from cmfjax.data.conversations import Request
from cmfjax.data.messages import detailed, parameters, parse_messages, parse_tools
from cmfjax.errors import InputError
from cmfjax.model.chat.demands import Demands
from cmfjax.model.chat.vocabulary import Vocabulary
from cmfjax.server.sequences import Event, Order

_Stop = Annotated[str, Field(min_length=1, max_length=200)]
_Count = Annotated[int, Field(ge=1)]
_Top = Annotated[int, Field(ge=0, le=20)]
MOST_TOOLS, MOST_MESSAGES = 128, 1024
_Tools = Annotated[list[Json], Field(max_length=MOST_TOOLS)]
_Messages = Annotated[list[Json], Field(max_length=MOST_MESSAGES)]
_Ids = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], Field(min_length=1)]
_Emit = Callable[[Event], object]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: int | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    prompt_cache_key: Annotated[str, Field(max_length=1024)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    # Only the values that change nothing.
    n: Literal[1] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[Json, Field(max_length=0)] | None = None
    user: Any = None
    safety_identifier: Any = None
    service_tier: Any = None

    def order(self, request: Request, emit: _Emit, route: str, **more: Any) -> Order:
        more = {"max_tokens": self.max_tokens} | more
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
        return Order(
            request,
            emit,
            route,
            sampling=self.model_dump(include=names, exclude_none=True),
            seed=self.seed,
            salt=self.cache_salt or self.prompt_cache_key or "",
            **more,
        )

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class _JsonSchema(BaseModel):
    schema_: Json = Field({}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def constraint(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise InputError("response_format of type json_schema needs a json_schema")
        return self.json_schema.schema_


class _Function(BaseModel):
    name: str


class _NamedTool(BaseModel):
    type: Literal["function"]
    function: _Function


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedTool], Field(max_length=MOST_TOOLS)]


class _AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class ChatBody(_Body):
    messages: _Messages
    max_completion_tokens: _Count | None = None
    tools: _Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | _AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: _Top | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    metadata: Any = None
    store: Any = None

    def to_order(self, emit: _Emit, route: str, vocabulary: Vocabulary) -> Order:
        messages, begun = self._split()
        tools, calls, tool = self._choice()
        arguments = self.chat_template_kwargs or {}
        if self.reasoning_effort:
            arguments = {"enable_thinking": self.reasoning_effort != "none"} | arguments
        schema = self.response_format.constraint() if self.response_format else None
        one_call = self.parallel_tool_calls is False
        return self.order(
            Conversation.of(messages, tools, arguments),
            emit,
            route,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            demands=Demands(schema, calls, tool, one_call, self.stops, begun),
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def _split(self) -> tuple[list[Json], str | None]:
        """The conversation, and the start of the reply."""
        if self.add_generation_prompt == self.continue_final_message:
            raise InputError("add_generation_prompt must be the opposite of continue_final_message")
        if not self.continue_final_message:
            return self.messages, None
        last = [*map(detailed, parse_messages(self.messages[-1:]))]
        if not last or last[0].role != "assistant" or last[0].tool_calls:
            raise InputError("continue_final_message needs a last message of an assistant's text")
        return self.messages[:-1], last[0].content

    def _choice(self) -> tuple[list[Json], Any, str | None]:
        """The tools to offer, `Demands.calls` and `Demands.tool`."""
        choice, tools = self.tool_choice or "auto", self.tools or []
        if isinstance(choice, str):
            if choice == "required" and not tools:
                raise InputError("tool_choice 'required' needs tools")
            return [] if choice == "none" else tools, choice, None
        named = [choice] if isinstance(choice, _NamedTool) else choice.allowed_tools.tools
        offered = {name: tool for tool in tools for name in parameters(parse_tools([tool]))}
        for name in sorted({tool.function.name for tool in named} - offered.keys()):
            raise InputError(f"tool_choice names {name!r:.80}, which is not among the tools")
        if isinstance(choice, _NamedTool):
            return tools, "required", choice.function.name
        return [offered[tool.function.name] for tool in named], choice.allowed_tools.mode, None


class CompletionBody(_Body):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(min_length=1, max_length=1)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: _Top | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None

    def to_order(self, emit: _Emit, route: str, vocabulary: Vocabulary) -> Order:
        given: Any = self.prompt
        prompt = given if isinstance(given, str) or isinstance(given[0], int) else given[0]
        ids = () if isinstance(prompt, str) else tuple(prompt)
        scores = bool(self.echo) and self.logprobs is not None
        return self.order(
            vocabulary.decode(ids) if ids else prompt,
            emit,
            route,
            demands=Demands(stops=self.stops, bare=True, scores_prompt=scores),
            top_logprobs=self.logprobs,
            ids=ids,
            echo=bool(self.echo),
        )


class RouteBody(_Body):
    prompt: str | None = None
    messages: _Messages | None = None
    tools: _Tools | None = None

    def to_order(self, emit: _Emit, route: str, vocabulary: Vocabulary) -> Order:
        if (self.prompt is None) == (self.messages is None):
            raise InputError("give either prompt or messages")
        request = (
            Conversation.of(self.messages or [], self.tools) if self.prompt is None else self.prompt
        )
        return self.order(request, emit, route, routes_only=True)


Body = ChatBody | CompletionBody | RouteBody


class ClassifyBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    input: str | Annotated[list[str], Field(min_length=1, max_length=2048)]
    skill: str | None = None
    user: Any = None
