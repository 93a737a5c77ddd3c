"""From text to token ids. One frame serves training, routing, gating and running."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NoReturn

from tokenizers import Tokenizer

from cmfjax import cmf
from cmfjax.data.conversations import Message, Request, earlier_messages, features, last_text
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.files import Json, read_bytes

CMF_IM_V1, _RAW = "cmf-im-v1", "raw-v1"
_IM_START, _IM_END = "<|im_start|>", "<|im_end|>"
# Stand-ins for the two texts of a turn, so that a template shows what it puts around them.
_USER, _REPLY = "\ue000user\ue001", "\ue000reply\ue001"
# Likewise for message number n. A template that trims text removes the white space at its ends.
_SLOT, _SLOTS = "\x1f\ue000{}\ue001\x1f", re.compile("(\x1f?\ue000[0-9]+\ue001\x1f?)")


class Frame:
    """A tokenizer together with the text that surrounds each turn.

    The frame is `cmf-im-v1` when the vocabulary has its two markers. Otherwise it is the model's
    chat template or, with none, the bare text and a newline. `contract` names which.
    """

    def __init__(self, tokenizer_json: bytes, settings: Json) -> None:
        self.tokenizer_json = tokenizer_json
        self.tokenizer = _parse_tokenizer(tokenizer_json)
        added = self.tokenizer.get_added_tokens_decoder().values()
        self._markers = [token.content for token in added if token.content.strip()]
        self._trims = False
        self._layouts: dict[tuple[str, ...], list[str]] = {}
        stops = list(settings.get("eos_token_ids", []))
        if _IM_START in self._markers and _IM_END in self._markers:
            self.contract, closing = CMF_IM_V1, _IM_END
            self.prefix, self.suffix = f"{_IM_START}user\n", f"{_IM_END}\n{_IM_START}assistant\n"
        elif template := settings.get("chat_template"):
            closing = self._adopt_template(template, settings)
        else:
            self.contract, closing = _RAW, ""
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

    def encode_prompt(self, request: Request) -> list[int]:
        """Ids of a request, up to where the reply begins. No message's text can forge a turn."""
        text = last_text(request)
        if earlier := earlier_messages(request):
            return self._encode_conversation([*earlier, Message("user", text)])
        text = text.strip() if self._trims else text
        if self._has_marker(text):
            return self.encode(self.prefix) + self.encode_plain(text) + self.encode(self.suffix)
        return self.encode(self.prefix + text + self.suffix)

    def contract_for(self, requests: Iterable[Request]) -> str:
        """The contract of a skill learned from `requests`, such as `cmf-im-v1+system+turns`."""
        return "+".join([self.contract, *sorted(features(requests))])

    def satisfies(self, contract: str, request: Request) -> bool:
        """Whether `request`, in this frame, uses nothing that `contract` leaves out."""
        frame, *allowed = contract.split("+")
        return frame == self.contract and features([request]) <= {*allowed} <= {"system", "turns"}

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

    def _encode_conversation(self, messages: Sequence[Message]) -> list[int]:
        roles = tuple(message.role for message in messages)
        if roles not in self._layouts:
            self._layouts[roles] = self._lay_out(roles)
        pieces = list(self._layouts[roles])
        for index, message in zip(range(1, len(pieces), 2), messages, strict=True):
            slot = pieces[index]
            text = message.content if slot[0].isspace() else message.content.lstrip()
            pieces[index] = text if slot[-1].isspace() else text.rstrip()
        # Joined, so that two messages cannot each hold half of a marker.
        if not self._has_marker("".join(pieces[1::2])):
            return self.encode("".join(pieces))
        encoders = (self.encode, self.encode_plain)
        return [token for i, piece in enumerate(pieces) for token in encoders[i % 2](piece)]

    def _lay_out(self, roles: Sequence[str]) -> list[str]:
        """The frame's own text, alternating with a slot for each message."""
        slots = [_SLOT.format(number) for number in range(len(roles))]
        if self.contract == CMF_IM_V1:
            turns = (f"{_IM_START}{r}\n{s}{_IM_END}\n" for r, s in zip(roles, slots, strict=True))
            text = "".join(turns) + f"{_IM_START}assistant\n"
        elif self.contract == _RAW:
            raise UnsupportedError("the model has no chat template, so it takes no conversation")
        else:
            messages = [{"role": r, "content": s} for r, s in zip(roles, slots, strict=True)]
            text = self._render(messages, add_generation_prompt=True)
        pieces = _SLOTS.split(text)
        if [slot.strip() for slot in pieces[1::2]] != [slot.strip() for slot in slots]:
            raise UnsupportedError(
                f"the model's chat template drops or repeats a message of: {', '.join(roles)}"
            )
        return pieces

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
        self._render: Callable[..., str] = partial(_render, template, names)
        user, reply = {"role": "user", "content": _USER}, {"role": "assistant", "content": _REPLY}
        prompt = self._render([user], add_generation_prompt=True)
        if prompt.count(_USER) != 1:
            raise UnsupportedError("its chat template does not place the user's text exactly once")
        self.prefix, self.suffix = prompt.split(_USER)
        spaced = [user | {"content": f" {_USER} "}]
        self._trims = self._render(spaced, add_generation_prompt=True) == prompt
        self.contract = f"chat-template:{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"
        whole = self._render([user, reply], add_generation_prompt=False)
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


def _render(template: str, tokens: Json, messages: list[Json], **variables: object) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # slow, and few models need it

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        compiled = sandbox.from_string(template)
        return compiled.render(
            messages=messages, raise_exception=raise_exception, **tokens, **variables
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise UnsupportedError(f"its chat template cannot be rendered: {error}") from None
