"""Decoder-only language models: conversion, one forward for every family, and generation."""

from cmfjax.model.config import ModelConfig, bf16_compute
from cmfjax.model.convert import convert
from cmfjax.model.export import export
from cmfjax.model.forward import forward
from cmfjax.model.generation import generate, stream
from cmfjax.model.loading import Model, load
from cmfjax.model.sampling import Sampling
from cmfjax.model.tracing import trace_model
from cmfjax.model.transformers_trace import trace_transformers

__all__ = [
    "Model",
    "ModelConfig",
    "Sampling",
    "bf16_compute",
    "convert",
    "export",
    "forward",
    "generate",
    "load",
    "stream",
    "trace_model",
    "trace_transformers",
]
