"""Another server's greedy answers to gate examples."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from cmfjax._io.progress import Progress
from cmfjax._io.remote import Remote
from cmfjax.data import Row
from cmfjax.data.exchange import body_of, response_of
from cmfjax.errors import InputError
from cmfjax.gates.checks.answers import Answer

_AT_ONCE, _SECONDS = 4, 600


def endpoint_answers(
    remote: Remote, rows: Sequence[Row], tokens: int, progress: Progress
) -> tuple[Remote, list[Answer]]:
    """If `remote` names no model, the first that it lists answers."""
    import openai

    def ask(row: Row) -> Answer:
        settings = {"model": remote.model, "temperature": 0, "max_tokens": tokens}
        body = body_of(row.request) | settings
        [choice] = client.post("/chat/completions", body=body, cast_to=dict[str, Any])["choices"]
        message = choice["message"] | {"content": choice["message"].get("content") or ""}
        try:
            return Answer(response_of(message), choice.get("finish_reason") != "length")
        except InputError:  # a call that is cut off or malformed is a wrong answer
            return Answer(json.dumps(message), stopped=False)

    found: list[Answer] = []
    client, pool = (
        openai.OpenAI(**remote.settings(), timeout=_SECONDS),
        ThreadPoolExecutor(_AT_ONCE),
    )
    try:
        remote = replace(remote, model=remote.model or client.models.list().data[0].id)
        for answer in pool.map(ask, rows):
            found.append(answer)
            progress("Quality: the answers of the endpoint", len(found), len(rows))
    except (openai.OpenAIError, json.JSONDecodeError) as error:
        raise InputError(remote.describe(error)) from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise InputError(f"{remote.url} gives no chat completions; it should end in /v1") from None
    finally:
        pool.shutdown(cancel_futures=True)
        client.close()
    return remote, found
