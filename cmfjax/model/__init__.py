"""Decoder-only language models: conversion, one forward for every family, and generation."""

from importlib import import_module
from typing import TYPE_CHECKING

from cmfjax.model.hf.convert import convert
from cmfjax.model.inspect.tracing import trace_model
from cmfjax.model.inspect.transformers_trace import trace_transformers
from cmfjax.model.loading import Model, load
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import forward, hidden_states, readout
from cmfjax.model.nn.likelihood import label_log_probs, token_log_probs
from cmfjax.model.padded import Generated, generate_padded
from cmfjax.model.sampling import Sampling
from cmfjax.model.saving import save
from cmfjax.model.settings import bf16_compute

if TYPE_CHECKING:
    from cmfjax.engine.generation import generate, stream
    from cmfjax.exporting.folder import export

__all__ = [
    "Generated",
    "Model",
    "ModelConfig",
    "Sampling",
    "bf16_compute",
    "convert",
    "export",
    "forward",
    "generate",
    "generate_padded",
    "hidden_states",
    "label_log_probs",
    "load",
    "readout",
    "save",
    "stream",
    "token_log_probs",
    "trace_model",
    "trace_transformers",
]
# These run on the engine, which is built on this package, so they are imported on first use.
_HOMES = {
    "generate": "engine.generation",
    "stream": "engine.generation",
    "export": "exporting.folder",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"cmfjax.{_HOMES[name]}"), name)
