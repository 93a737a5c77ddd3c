"""What some tests need from outside the checkout."""

import os

import pytest

from cmfjax.errors import InputError
from cmfjax.model import convert

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FAMILIES = [
    "llama", "llama-rope-llama3", "mistral-window", "qwen2", "qwen3-yarn", "qwen2-moe",
    "qwen3-moe", "gemma2", "gemma3",
]  # fmt: skip


def require(available, reason):
    """Skip without it, except in CI, where a skip would hide a check."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def converted(model, path):
    try:
        convert(model, path)
    except InputError as error:
        require(False, str(error))
    return path
