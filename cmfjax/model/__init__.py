"""Decoder-only language models: conversion, one forward for every family, and generation."""

from cmfjax.model.decode.generation import generate, stream
from cmfjax.model.decode.padded import Generated, generate_padded
from cmfjax.model.decode.sampling import Sampling
from cmfjax.model.hf.convert import convert
from cmfjax.model.hf.export import export
from cmfjax.model.inspect.tracing import trace_model
from cmfjax.model.inspect.transformers_trace import trace_transformers
from cmfjax.model.loading import Model, load
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import forward
from cmfjax.model.saving import save
from cmfjax.model.settings import bf16_compute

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
    "load",
    "save",
    "stream",
    "trace_model",
    "trace_transformers",
]
