"""A server's log: a row for each reply, and one for each piece of feedback on a reply."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, StrictBool, StringConstraints, model_validator

from cmfjax._io.appending import read_lines
from cmfjax._io.files import Json
from cmfjax.data.exchange import request_of
from cmfjax.data.rows import Row
from cmfjax.errors import FormatError, InputError

VERSION = 2
FALLBACK = "@fallback"
"""Who answered, in a log. No skill's id has the mark."""


class Feedback(BaseModel):
    """The right response to a request, or whether the one that was given is right."""

    model_config = ConfigDict(extra="forbid")

    id: Annotated[str, StringConstraints(max_length=200)]
    response: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    good: StrictBool | None = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> "Feedback":
        if (self.response is None) == (self.good is None):
            raise ValueError("give either response or good")
        return self

    def to_json(self) -> Json:
        said = self.model_dump(exclude_none=True, exclude={"id"})
        return {"feedback": said, "id": self.id, "version": VERSION}


@dataclass(frozen=True)
class Exchange:
    """One request, and all that is known of its answer."""

    id: str
    row: Row
    """With the answer as its response, if that was finished."""
    answered_by: str | None
    confidence: float | None = None
    correction: str | None = None
    good: bool | None = None

    def after(self, feedback: Feedback) -> "Exchange":
        """The last word stands, except that calling a reply bad keeps its correction."""
        if feedback.good is False:
            return replace(self, good=False)
        return replace(self, correction=feedback.response, good=feedback.good)


def read_traffic(path: Path) -> dict[str, Exchange]:
    """By id, oldest first. A row of version 1 has no id and no answer, and is named by its line."""
    found: dict[str, Exchange] = {}
    for line, record in read_lines(path):
        try:
            if (version := record.get("version")) not in (1, VERSION):
                raise ValueError(f"it has version {version}, not 1 or {VERSION}")
            if "feedback" not in record:
                if exchange := _exchange(record, Row("", file=str(path), line=line)):
                    found[exchange.id] = exchange
            elif record["id"] in found:
                said = Feedback(id=record["id"], **record["feedback"])
                found[said.id] = found[said.id].after(said)
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{path} line {line} is no row of a server's log: {error}") from None
    return found


def _exchange(record: Json, place: Row) -> Exchange | None:
    """None for a request that only a fallback could read, such as one with a picture."""
    if record["version"] == 1:
        return Exchange(f"line-{place.line}", place.asking(record["prompt"]), record["src"])
    if not record["prompt"]:
        return None
    try:
        row = place.asking(request_of(record["request"]))
    except InputError:
        return None
    is_whole = record["finish_reason"] in ("stop", "tool_calls") and not record["request"].get(
        "stop"
    )
    row = replace(row, response=record["answer"] or None) if is_whole else row
    return Exchange(record["id"], row, record["answered_by"], record["confidence"])


def as_prompt(record: Any) -> Any:
    """What a reader of prompts takes from a record. None for a log's row that holds no prompt."""
    is_logged = isinstance(record, Mapping) and str(record.get("version")) == str(VERSION)
    if not (is_logged and "id" in record and record.keys() & {"feedback", "answered_by"}):
        return record
    has_prompt = str(record.get("prompt") or "").strip()
    return {key: record[key] for key in ("prompt", "src", "id")} if has_prompt else None
