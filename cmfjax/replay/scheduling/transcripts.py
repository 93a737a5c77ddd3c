"""The messages of a model-driven node, and how they are kept short. The texts are areev's."""

from collections.abc import Sequence
from typing import Any

from cmfjax._io.files import Json
from cmfjax.replay.messages import Failed, Key, Outcome
from cmfjax.replay.values.comparison import canonical

_KEPT_TAIL = 4


def said_by_user(content: Any) -> Json:
    return {"role": "user", "content": content}


# Ours, as it is only ever an effect's input.
SUMMARY_REQUEST = said_by_user("Summarise the messages above. Keep every fact that the task needs.")


def tool_message(call_id: str, key: Key, outcome: Outcome, longest: int | None) -> Json:
    """A result of over `longest` characters keeps its two ends, and points to the journal."""
    content = str(outcome) if isinstance(outcome, Failed) else outcome.result
    text = content if isinstance(content, str) else canonical(content)
    if longest is not None and len(text) > longest:
        ends = {"head": text[: longest // 2], "tail": text[len(text) - longest // 2 :]}
        journal = {"attempt": key.attempt, "effect_seq": key.effect_seq}
        content = {"truncated": True, "chars": len(text), **ends, "journal": journal}
    is_error = isinstance(outcome, Failed)
    return {"role": "tool", "tool_call_id": call_id, "content": content, "is_error": is_error}


def foldable(messages: Sequence[Json]) -> int:
    """How many messages after the first a summary may replace. A call keeps its results."""
    end = len(messages) - _KEPT_TAIL
    if end <= 1:
        return 0
    while end < len(messages) and messages[end]["role"] == "tool":
        end += 1
    return end - 1


def folded(messages: Sequence[Json], end: int, count: int, key: Key, summary: str) -> list[Json]:
    note = (
        f"[Areev fold {count}: transcript entries 1..{end} of attempt {key.attempt} were replaced "
        f"by this summary, journaled at effect_seq {key.effect_seq}. The full record — every turn "
        "and every tool result — is in this run's journal.]"
    )
    return [messages[0], said_by_user(f"{note}\n{summary}"), *messages[end:]]


def cannot_fold(node: str, prompt_tokens: int, ceiling: int | None) -> str:
    refused = "the provider's own limit, which it refused the request against"
    limit = refused if ceiling is None else f"a ceiling of {ceiling}"
    return (
        f"RUN-E024: node '{node}' has a transcript the model reported at {prompt_tokens} prompt "
        f"tokens against {limit}, and nothing is left to fold — the node's input and the kept tail "
        "alone exceed it. Raise --llm-context-tokens, bound oversized tool results "
        "(--llm-tool-result-chars), or split the node"
    )
