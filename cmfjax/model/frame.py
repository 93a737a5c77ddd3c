"""From text to token ids. One frame serves training, routing, gating and running."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NoReturn

from tokenizers import Tokenizer

from cmfjax import cmf
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.files import Json, read_bytes

CMF_IM_V1 = "cmf-im-v1"
_IM_START, _IM_END = "<|im_start|>", "<|im_end|>"
# Stand-ins for the two texts of a turn, so that a template shows what it puts around them.
_USER, _REPLY = "\ue000user\ue001", "\ue000reply\ue001"


class Frame:
    """A tokenizer together with the text that surrounds one user turn.

    The frame is `cmf-im-v1` when the vocabulary has its two markers. Otherwise it is the model's
    chat template or, with none, the bare text and a newline. `contract` names which.
    """

    def __init__(self, tokenizer_json: bytes, settings: Json) -> None:
        self.tokenizer_json = tokenizer_json
        self.tokenizer = _parse_tokenizer(tokenizer_json)
        added = self.tokenizer.get_added_tokens_decoder().values()
        self._markers = [token.content for token in added if token.content.strip()]
        self._trims = False
        stops = list(settings.get("eos_token_ids", []))
        if _IM_START in self._markers and _IM_END in self._markers:
            self.contract, closing = CMF_IM_V1, _IM_END
            self.prefix, self.suffix = f"{_IM_START}user\n", f"{_IM_END}\n{_IM_START}assistant\n"
        elif template := settings.get("chat_template"):
            closing = self._adopt_template(template, settings)
        else:
            self.contract, closing = "raw-v1", ""
            self.prefix, self.suffix = self._leading_tokens(), "\n"
        closers = [marker for marker in self._markers if closing.lstrip().startswith(marker)]
        ending = self.encode(max(closers, key=len))[-1:] if closers else stops[:1]
        self.end_of_turn: int | None = ending[0] if ending else None
        self.stop_ids = tuple(dict.fromkeys(ending + stops))

    @classmethod
    def from_file(cls, file: cmf.CmfFile) -> "Frame":
        beside = file.path.with_name("tokenizer.json")
        if not file.vocab and not beside.is_file():
            raise UnsupportedError(
                "it embeds no tokenizer, and there is no tokenizer.json beside it"
            )
        return cls(file.vocab or read_bytes(beside), file.header.get("tokenizer_config") or {})

    def encode(self, text: str) -> list[int]:
        """Ids of `text`, with chat markers recognised and nothing added."""
        return _encode(self.tokenizer, text)

    def encode_plain(self, text: str) -> list[int]:
        """Ids of a user's `text`, in which a chat marker is ordinary characters."""
        return _encode(self._plain_tokenizer if self._has_marker(text) else self.tokenizer, text)

    def encode_prompt(self, text: str) -> list[int]:
        """Ids of one user turn, up to where the reply begins. The text cannot forge a turn."""
        text = text.strip() if self._trims else text
        if self._has_marker(text):
            return self.encode(self.prefix) + self.encode_plain(text) + self.encode(self.suffix)
        return self.encode(self.prefix + text + self.suffix)

    def encode_reply(self, text: str) -> list[int]:
        """Ids that a model must produce to reply with `text` and stop."""
        if self.end_of_turn is None:
            raise UnsupportedError(
                "the model names no end-of-turn token, so it cannot learn to stop"
            )
        return [*self.encode_plain(text), self.end_of_turn]

    def with_bos(self, ids: list[int]) -> list[int]:
        """`ids` after whatever the tokenizer itself puts before a bare text."""
        leading = self.encode(self._leading_tokens())
        return ids if ids[: len(leading)] == leading else leading + ids

    def decode(self, ids: Iterable[int]) -> str:
        kept = [token for token in ids if token not in self.stop_ids]
        return self.tokenizer.decode(kept, skip_special_tokens=False)

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Pieces of text that add up to `decode(ids)`, never ending inside a character."""
        seen: list[int] = []
        sent = 0
        for token in ids:
            seen.append(token)
            text = self.decode(seen).rstrip("\ufffd")
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
        if rest := self.decode(seen)[sent:]:
            yield rest

    def _has_marker(self, text: str) -> bool:
        return any(marker in text for marker in self._markers)

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        return _parse_tokenizer(
            json.dumps(json.loads(self.tokenizer_json) | {"added_tokens": []}).encode()
        )

    def _leading_tokens(self) -> str:
        """What the tokenizer itself puts before a text, such as a BOS token."""
        encoded = self.tokenizer.encode("a")
        first_of_text = [*encoded.special_tokens_mask, 0].index(0)
        return "".join(encoded.tokens[:first_of_text])

    def _adopt_template(self, template: str, settings: Json) -> str:
        """Take the frame from a chat template; return what it puts after a reply."""
        ids = {
            "bos_token": settings.get("bos_token_id"),
            "eos_token": next(iter(settings.get("eos_token_ids", [])), None),
        }
        names = {
            k: "" if i is None else self.tokenizer.id_to_token(i) or "" for k, i in ids.items()
        }
        user, reply = {"role": "user", "content": _USER}, {"role": "assistant", "content": _REPLY}
        prompt = _render(template, [user], add_generation_prompt=True, **names)
        if prompt.count(_USER) != 1:
            raise UnsupportedError("its chat template does not place the user's text exactly once")
        self.prefix, self.suffix = prompt.split(_USER)
        spaced = [user | {"content": f" {_USER} "}]
        self._trims = _render(template, spaced, add_generation_prompt=True, **names) == prompt
        self.contract = f"chat-template:{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"
        whole = _render(template, [user, reply], add_generation_prompt=False, **names)
        return whole.partition(_REPLY)[2]


def _parse_tokenizer(data: bytes) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(data)
    except Exception as error:  # the library raises nothing more specific
        raise FormatError(f"its tokenizer cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"the text {text!r:.60} is not valid Unicode") from None
    # The frame carries any BOS token; letting the tokenizer add one too would double it.
    return tokenizer.encode(text, add_special_tokens=False).ids


def _render(template: str, messages: list[Json], **variables: object) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # slow, and few models need it

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        compiled = sandbox.from_string(template)
        return compiled.render(messages=messages, raise_exception=raise_exception, **variables)
    except Exception as error:  # a template is a program, and can raise anything
        raise UnsupportedError(f"its chat template cannot be rendered: {error}") from None
