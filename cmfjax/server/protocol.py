"""OpenAI's request bodies. A parameter that matters is followed, or refused by name."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cmfjax._io.files import Json
from cmfjax.data import Conversation
from cmfjax.data.conversations import Request
from cmfjax.errors import InputError
from cmfjax.server.sequences import Event, Order

_Stop = Annotated[str, Field(min_length=1, max_length=200)]
_Count = Annotated[int, Field(ge=1)]
_Top = Annotated[int, Field(ge=0, le=20)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    # Only the values that change nothing.
    n: Literal[1] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[Json, Field(max_length=0)] | None = None
    user: Any = None

    def order(
        self, request: Request, emit: Callable[[Event], object], route: str, **more: Any
    ) -> Order:
        sampling = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        more = {"max_tokens": self.max_tokens} | more
        return Order(request, emit, route, sampling=sampling, seed=self.seed, stop=stop, **more)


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


class ChatBody(_Body):
    messages: list[Json]
    max_completion_tokens: _Count | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: Literal[True] | None = None
    response_format: _ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: _Top | None = None
    chat_template_kwargs: Json | None = None
    metadata: Any = None
    store: Any = None

    def to_order(self, emit: Callable[[Event], object], route: str) -> Order:
        tools = None if self.tool_choice == "none" else self.tools
        return self.order(
            Conversation.of(self.messages, tools, self.chat_template_kwargs),
            emit,
            route,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            schema=self.response_format.constraint() if self.response_format else None,
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


class CompletionBody(_Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]
    logprobs: _Top | None = None
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None

    def to_order(self, emit: Callable[[Event], object], route: str) -> Order:
        prompt = self.prompt if isinstance(self.prompt, str) else self.prompt[0]
        return self.order(prompt, emit, route, top_logprobs=self.logprobs, raw=True)


class RouteBody(_Body):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None

    def to_order(self, emit: Callable[[Event], object], route: str) -> Order:
        if (self.prompt is None) == (self.messages is None):
            raise InputError("give either prompt or messages")
        request = (
            Conversation.of(self.messages or [], self.tools) if self.prompt is None else self.prompt
        )
        return self.order(request, emit, route, max_tokens=0)


Body = ChatBody | CompletionBody | RouteBody


class ClassifyBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    input: str | Annotated[list[str], Field(min_length=1, max_length=2048)]
    skill: str | None = None
    user: Any = None
