"""What a client asks of a reply, beyond the conversation itself."""

from dataclasses import dataclass
from typing import Literal

from cmfjax._io.files import Json
from cmfjax.errors import InputError


@dataclass(frozen=True)
class Demands:
    schema: Json | None = None
    """For its text. Thinking and calls are free of it."""
    calls: Literal["auto", "none", "required"] = "auto"
    tool: str | None = None
    """The only one that it may call."""
    one_call: bool = False
    stops: tuple[str, ...] = ()
    """They end it where they stand in its text, and not inside its thinking or a call."""
    begun: str | None = None
    """The start of the reply, which the model continues."""
    bare: bool = False
    """Whether all that is generated is text. The backbone then gets the message with no frame."""
    scores_prompt: bool = False

    def __post_init__(self) -> None:
        if self.begun is not None and (self.schema is not None or self.calls == "required"):
            raise InputError("a continued message cannot also have a schema or a forced call")


NO_DEMANDS = Demands()
