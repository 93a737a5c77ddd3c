"""Choosing the method and the encoder, unless the user has."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from cmfjax.cmf import CmfFile
from cmfjax.cmf.encoder import ENCODER, router_layer
from cmfjax.data import Row, responses
from cmfjax.data.answers import CALL, END_THINK
from cmfjax.data.conversations import as_conversation, features
from cmfjax.data.labelling import Labelling
from cmfjax.data.manners import is_manner
from cmfjax.data.rows import decided_by_context
from cmfjax.errors import InputError
from cmfjax.model.encoder.choosing import encoder_for
from cmfjax.model.encoder.stored import StoredEncoder
from cmfjax.routing.descriptors import scored_classes
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.methods.adoption import Adoption
from cmfjax.teach.methods.ffn import Ffn
from cmfjax.teach.methods.labels import Labels
from cmfjax.teach.methods.lora import Lora
from cmfjax.teach.methods.method import Method
from cmfjax.teach.settings import part

METHODS: dict[str, Any] = {method.name: method for method in (Labels, Lora, Ffn, Adoption)}
# Each of these asks for a kind of skill. The rest only tune one, so another method leaves them be.
_DECISIVE = ("steps", "epochs", "layers", "rank", "min_precision", "decline_share", "tune_encoder")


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
    labelling = Labelling.of(train)
    if labelling.is_closed(train):
        obstacle = _against_labels(config, train)
        name, found = Lora.name if obstacle else Labels.name, f"form a closed set{obstacle}"
    things = "labels" if labelling.separator else "responses"
    counts = f"{len(labelling.names)} different {things} of {len(train)} examples"
    return name, f"Method: {name}, as the {counts} {found}."


def _against_labels(config: TeachConfig, train: Sequence[Row]) -> str:
    """Why a head on the last message cannot stand in for training, if so."""
    given = [name for name in unused_settings(config, Labels.name) if name in _DECISIVE]
    if given := given + ["the metric loss"] * (config.metric == "loss"):
        return f", but {' or '.join(given)} was given"
    if features(row.request for row in train) & {"turns", "results"}:
        return ", but may depend on earlier turns"
    systems = {as_conversation(row.request).system or "" for row in train}
    if len({"" if is_manner(text) else text for text in systems}) > 1 or decided_by_context(train):
        return ", but may depend on the system prompt"
    if any(tag in text for text in responses.answers(train) for tag in (CALL, END_THINK)):
        return ", but call tools or think"
    return ""


def choose_encoder(
    config: TeachConfig, method: Method, base: CmfFile | None, train: Sequence[Row]
) -> StoredEncoder | None:
    """The one that the new skill or its router will read, if either will."""
    routed_at = router_layer(base.header) if base and scored_classes(base.header) else None
    # Earlier skills tie the router to what it reads, and cortiq knows no encoder.
    for_router = routed_at is None and config.phi_layer is None and method.name != Ffn.name
    if config.encoder == "none":
        return None
    if for_router or method.reads_encoder or routed_at == ENCODER:
        try:
            return encoder_for(base, config.encoder, [row.prompt for row in train])
        except InputError as error:
            if config.encoder:
                raise
            raise InputError(
                f"{error}. Name a folder with --encoder, or pass --encoder none"
            ) from None
    if config.encoder:
        warnings.warn("--encoder is not used: this skill's router reads the backbone", stacklevel=2)
    return None
