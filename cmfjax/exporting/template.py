"""A frame as one chat template, for programs that know nothing of skills."""

from cmfjax.model.chat.dialect import OFFER, Dialect
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.habits import Habits

# These do in Jinja what `Dialect` does to messages before a template sees them.
_CALLS = r"""
{% set spelled = namespace(messages=[], text='') %}
{% for message in messages %}
{% if message.tool_calls %}
{% set spelled.text = message.content or '' %}
{% for call in message.tool_calls %}
{% set given = call.function.arguments %}
{% set spelled.text = spelled.text + ('\n' if spelled.text else '') + '<tool_call>\n{"name": '
 + (call.function.name | tojson) + ', "arguments": '
 + (given if given is string else given | tojson) + '}\n</tool_call>' %}
{% endfor %}
{% set spelled.messages = spelled.messages + [{'role': 'assistant', 'content': spelled.text}] %}
{% else %}
{% set spelled.messages = spelled.messages + [message] %}
{% endif %}
{% endfor %}
{% set messages = spelled.messages %}
"""
_RESULTS = r"""
{% set told = namespace(messages=[], text='') %}
{% for message in messages %}
{% if message.role == 'tool' %}
{% set told.messages = told.messages[:-1] if told.text else told.messages %}
{% set told.text = told.text + ('\n' if told.text else '') + '<tool_response>\n'
 + message.content + '\n</tool_response>' %}
{% set told.messages = told.messages + [{'role': 'user', 'content': told.text}] %}
{% else %}
{% set told.text = '' %}
{% set told.messages = told.messages + [message] %}
{% endif %}
{% endfor %}
{% set messages = told.messages %}
"""
_TOOLS = r"""
{% if tools %}
{% set listed = namespace(lines=[]) %}
{% for tool in tools %}{% set listed.lines = listed.lines + [tool.function | tojson] %}{% endfor %}
{% set offer = BEFORE + (listed.lines | join('\n')) + AFTER %}
{% set first = messages[0] %}
{% if first.role == 'system' %}
{% set messages = [{'role': 'system', 'content': first.content + '\n\n' + offer}] + messages[1:] %}
{% elif HAS_SYSTEM %}
{% set messages = [{'role': 'system', 'content': offer}] + messages %}
{% else %}
{% set messages = [{'role': 'user', 'content': offer + '\n\n' + first.content}] + messages[1:] %}
{% endif %}
{% set tools = none %}
{% endif %}
"""


def standalone_template(frame: Frame, source: str) -> str:
    """`source`, after what makes it write the prompts that a skill learned."""
    habits = frame.habits or Habits()
    arguments = habits.arguments.items()
    steps = [f"{{% set {k} = {_literal(v)} %}}" for k, v in arguments if k.isidentifier()]
    if habits.tools:
        steps.append("{% set tools = none %}")
    if habits.system:
        opening = _literal([{"role": "system", "content": habits.system}])
        missing = f"({opening} if messages[0].role != 'system' else [])"
        steps.append(f"{{% set messages = {missing} + messages %}}")
    if "tools" in habits.features:
        steps += _in_our_words(frame.dialect, lists_tools=not habits.tools)
    return "".join(steps) + source


def _in_our_words(dialect: Dialect, lists_tools: bool) -> list[str]:
    before, after = OFFER.format(tools="\0").split("\0")
    tools = _TOOLS.replace("HAS_SYSTEM", _literal(dialect.shows_system))
    tools = tools.replace("BEFORE", _literal(before)).replace("AFTER", _literal(after))
    needed = {
        tools: lists_tools and not dialect.shows_tools,
        _CALLS: not dialect.shows_calls,
        _RESULTS: not dialect.shows_results,
    }
    return [step.replace("\n", "") for step in needed if needed[step]]


def _literal(value: object) -> str:
    """With only the escapes that llama.cpp's Jinja knows."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)} " for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):
        escapes = {"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"}
        return f"'{value.translate(str.maketrans(escapes))}'"
    return str(value).lower()
