"""What a Python callable returned, as the outcome that the journal will give back."""

import json
from dataclasses import replace
from typing import Any

from cmfjax.replay.messages import Completed, Failed
from cmfjax.replay.state import SPENDING
from cmfjax.replay.values.comparison import canonical, is_count


def _as_numbers(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return value.tolist()


def as_json(value: Any) -> Any:
    """So that a live run and a replay see the same. JAX and NumPy arrays become their numbers."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_as_numbers))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"not JSON: {error}") from None


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def completed(returned: Any) -> Completed:
    outcome = returned if isinstance(returned, Completed) else Completed(returned)
    spend = as_json([getattr(outcome, name) for name in SPENDING])
    if not all(map(is_count, spend)):
        raise ValueError("not usable: tokens and usd_micros must be whole numbers from 0 up")
    result = as_json(outcome.result)
    return Completed(result, _size(canonical(result)), *spend)


def completed_turn(returned: Any) -> Completed:
    """A model's reply: its text, or an object with `text` or `tool_calls`."""
    outcome = returned if isinstance(returned, Completed) else Completed(returned)
    reply = {"text": outcome.result} if isinstance(outcome.result, str) else outcome.result
    if not isinstance(reply, dict) or not (
        isinstance(reply.get("text"), str) or isinstance(reply.get("tool_calls"), list)
    ):
        raise ValueError("not a model's reply: return text, or an object with text or tool_calls")
    return completed(replace(outcome, result=reply))


def failed(cause: str, detail: str) -> Failed:
    return Failed(cause, detail, _size(detail))
