"""Choosing the method from the data, unless the user has."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from cmfjax.data import Row, responses
from cmfjax.data.answers import CALL, END_THINK
from cmfjax.data.conversations import features
from cmfjax.errors import InputError
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.methods.adoption import Adoption
from cmfjax.teach.methods.ffn import Ffn
from cmfjax.teach.methods.labels import Labels
from cmfjax.teach.methods.lora import Lora
from cmfjax.teach.methods.method import Method
from cmfjax.teach.settings import part

METHODS: dict[str, Any] = {method.name: method for method in (Labels, Lora, Ffn, Adoption)}
# Each of these asks for a kind of skill. The rest only tune one, so another method leaves them be.
_DECISIVE = ("steps", "epochs", "layers", "rank", "min_precision", "decline_share")


def choose_method(config: TeachConfig, train: Sequence[Row]) -> tuple[Method, str | None]:
    """The method with its own settings; and why, if it was left to cmfjax."""
    name, why = Adoption.name if config.adapter else config.method, None
    if name == "auto":
        name, why = _by_the_data(config, train)
    unused = [] if name == Adoption.name else unused_settings(config, name)
    for setting in _DECISIVE:
        if setting in unused:
            owner = next(other for other in METHODS if setting in _settings_of(other))
            raise InputError(
                f"the method {name} takes no {setting}; remove it, or pass --method {owner}"
            )
    if name == Labels.name and config.metric == "loss":
        raise InputError("a label skill has no loss; choose another metric, or --method lora")
    return METHODS[name](part(config, METHODS[name].Settings), train), why


def unused_settings(config: TeachConfig, method: str) -> list[str]:
    """Those that the user chose, and that only other methods read."""
    others = {name for other in METHODS for name in _settings_of(other)} - _settings_of(method)
    return sorted(name for name in others if getattr(config, name) != getattr(TeachConfig, name))


def _settings_of(method: str) -> set[str]:
    return {field.name for field in fields(METHODS[method].Settings)}


def _by_the_data(config: TeachConfig, train: Sequence[Row]) -> tuple[str, str]:
    name, found = Lora.name, "must be written and not chosen"
    if responses.is_closed_set(train):
        obstacle = _against_labels(config, train)
        name, found = Lora.name if obstacle else Labels.name, f"form a closed set{obstacle}"
    counts = f"{len({*responses.answers(train)})} different responses of {len(train)} examples"
    return name, f"Method: {name}, as the {counts} {found}."


def _against_labels(config: TeachConfig, train: Sequence[Row]) -> str:
    """Why a head on the last message cannot stand in for training, if so."""
    given = [name for name in unused_settings(config, Labels.name) if name in _DECISIVE]
    if given := given + ["the metric loss"] * (config.metric == "loss"):
        return f", but {' or '.join(given)} was given"
    if features(row.request for row in train) & {"turns", "results"}:
        return ", but may depend on earlier turns"
    if any(tag in text for text in responses.answers(train) for tag in (CALL, END_THINK)):
        return ", but call tools or think"
    return ""
