"""Rendering a Jinja chat template in a sandbox, with all that transformers offers one."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cmfjax._io.files import Json
from cmfjax.errors import UnsupportedError


def fixed_date() -> datetime:
    """For prompts that must not change overnight. It is the date that Llama 3 falls back on."""
    return datetime(2024, 7, 26)


@dataclass(frozen=True)
class Template:
    source: str
    variables: Mapping[str, object] = field(default_factory=dict)
    clock: Callable[[], datetime] | None = datetime.now
    """What `strftime_now` reads. With None the template has no such function."""
    tool_source: str | None = None
    """A second template, which some models keep for requests with tools."""

    def render(
        self,
        messages: Sequence[Json],
        prompting: bool,
        tools: Sequence[Json] = (),
        arguments: Mapping[str, object] | None = None,
    ) -> str:
        """The conversation as text, followed by the start of a reply if `prompting`."""
        given = {**self.variables, **(arguments or {})}
        given |= {"messages": [*messages], "add_generation_prompt": prompting}
        if tools:
            given["tools"] = [*tools]
        if clock := self.clock:
            given["strftime_now"] = lambda layout: clock().strftime(layout)
        try:
            return _compiled((tools and self.tool_source) or self.source).render(given)
        except Exception as error:  # a template is a program, and can raise anything
            raise UnsupportedError(f"its chat template cannot be rendered: {error}") from None


class _Generation(Extension):
    """`{% generation %}` marks a reply for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


@cache
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    return sandbox.from_string(source)
