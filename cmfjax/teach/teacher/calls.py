"""Asking the teacher. Each answer is journaled as it arrives, so none is paid for twice."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from cmfjax._io.appending import append_line, read_lines
from cmfjax._io.files import Json, sha256_json
from cmfjax._io.progress import Progress
from cmfjax._io.remote import Remote
from cmfjax.data.exchange import response_of
from cmfjax.errors import FormatError, InputError

if TYPE_CHECKING:
    import openai

_VERSION, _AT_ONCE, _RETRIES, _SECONDS = 1, 4, 5, 120
# After this many unusable answers and no other, more calls would only cost more.
_HOPELESS = 12


class Calls:
    """`allowed` is how many more this run may make."""

    def __init__(self, remote: Remote, journal: Path, allowed: int, progress: Progress) -> None:
        self._remote, self._journal, self._progress = remote, journal, progress
        self._allowed, self._known = allowed, dict[str, Json]()
        self._sets_temperature = True
        for line, row in read_lines(journal) if journal.exists() else ():
            if row.get("version") != _VERSION or not {"call", "response", "fault"} <= row.keys():
                raise FormatError(f"{journal} line {line} is no teacher's answer of version 1")
            self._known[row["call"]] = row

    def ask(self, bodies: Sequence[Json], task: str) -> list[Json]:
        """For each, its `response`, or else the `fault` for which it has none."""
        names = [sha256_json([self._remote.model, body]) for body in bodies]
        if new := {n: body for n, body in zip(names, bodies, strict=True) if n not in self._known}:
            if len(new) > self._allowed:
                raise InputError(
                    f"this needs {len(new)} more calls to the teacher, and {self._allowed} are "
                    "allowed; raise --teacher-calls, or give fewer prompts. A dry run makes none"
                )
            self._allowed -= len(new)
            self._call_all(new, task)
        return [self._known[name] for name in names]

    def _call_all(self, bodies: dict[str, Json], task: str) -> None:
        import openai

        append_line(self._journal, None)
        client = openai.OpenAI(**self._remote.settings(), max_retries=_RETRIES, timeout=_SECONDS)
        stopping, faults = threading.Event(), list[str | None]()

        def call(name: str) -> None:
            if stopping.is_set():
                return
            try:
                found = self._call(client, name, bodies[name])
            except BaseException:
                stopping.set()
                raise
            self._known[name] = found
            faults.append(found["fault"])

        with client, ThreadPoolExecutor(_AT_ONCE) as pool:
            try:
                for done, _ in enumerate(pool.map(call, bodies), 1):
                    self._progress(task, done, len(bodies))
                    if len(faults) >= _HOPELESS and all(faults):
                        raise InputError(f"none of the teacher's answers can be used: {faults[0]}")
            except (openai.OpenAIError, json.JSONDecodeError) as error:
                kept = f"Its answers so far are in {self._journal}, so run this again"
                raise InputError(f"{self._remote.describe(error)}. {kept}") from None
            finally:
                stopping.set()

    def _call(self, client: "openai.OpenAI", name: str, body: Json) -> Json:
        import openai

        sent = {k: v for k, v in body.items() if self._sets_temperature or k != "temperature"}
        try:
            reply = client.post(
                "/chat/completions", body=sent | {"model": self._remote.model}, cast_to=object
            )
        except openai.BadRequestError as error:
            if error.param == "temperature" and "temperature" in sent:  # as reasoning models say
                self._sets_temperature = False
                return self._call(client, name, body)
            # That costs nothing, and so is not kept.
            return {"response": None, "fault": self._remote.describe(error)}
        response, fault = _read(reply)
        asked = body["messages"][-1]["content"]
        row = {"call": name, "prompt": asked, "response": response, "fault": fault}
        append_line(self._journal, row | {"version": _VERSION}, durable=True)
        return row


def _read(reply: object) -> tuple[str | None, str | None]:
    try:
        choice = reply["choices"][0]  # type: ignore[index]
        message, finish = choice["message"], choice.get("finish_reason")
        response = (
            response_of(message) if message.get("content") or message.get("tool_calls") else ""
        )
    except InputError as error:
        return None, f"its {error}"
    except (LookupError, TypeError, AttributeError):
        raise InputError(
            "the teacher's reply is no chat completion; its URL should end in /v1"
        ) from None
    if finish in ("length", "content_filter"):
        return None, f"it was cut off ({finish})"
    return (response, None) if response else (None, "it is empty")
