"""A Hugging Face checkpoint, from a folder or the hub, read one tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cmfjax._io.files import Json, StrPath, read_bytes, read_json_object
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.chat.frames import Frames
from cmfjax.model.hf.chat_files import read_chat_files, read_generation
from cmfjax.model.hf.hub import download
from cmfjax.model.hf.import_config import arch_from_config, fp8_block, rope_settings, text_config
from cmfjax.model.hf.stored_tensors import StoredTensor, list_tensors
from cmfjax.model.nn.layout import SENTENCEPIECE


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    arch: Json
    rope_settings: Json
    frames: Frames
    generation: Json
    """The sampling settings that the model's makers recommend."""
    tensors: dict[str, StoredTensor]
    is_multimodal: bool
    sentencepiece: bytes

    @property
    def tokenizer(self) -> bytes:
        return self.frames.vocabulary.json

    @property
    def tokenizer_config(self) -> Json:
        return self.frames.settings

    @classmethod
    def open(cls, model: StrPath) -> "Checkpoint":
        """Read the settings and the list of tensors. A hub id, or `id@revision`, is downloaded."""
        local = Path(model).is_dir()
        folder = Path(model) if local else _download(str(model))
        arch, rope = _read_arch(folder / "config.json", model)
        config, older = read_json_object(folder / "config.json"), folder / SENTENCEPIECE
        return cls(
            name=folder.resolve().name if local else str(model).partition("@")[0],
            revision=None if local else folder.name,
            arch=arch,
            rope_settings=rope,
            frames=read_chat_files(folder),
            generation=read_generation(folder),
            tensors=list_tensors(folder, arch, fp8_block(config)),
            is_multimodal="text_config" in config,
            sentencepiece=read_bytes(older) if older.is_file() else b"",
        )


def _read_arch(path: Path, model: StrPath) -> tuple[Json, Json]:
    config = read_json_object(path)
    try:
        return arch_from_config(text_config(config)), rope_settings(text_config(config))
    except UnsupportedError as error:
        raise UnsupportedError(f"{model}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} lacks the setting {error}") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} has a setting of the wrong type or value: {error}") from None


@cache
def _download(model: str) -> Path:
    if model.endswith(".cmf"):
        raise InputError(f"{model} is a CMF file, which is never rewritten; convert its checkpoint")

    def fetch(snapshot: Callable[..., str]) -> str:
        wanted = ["*.json", "*.jinja", SENTENCEPIECE, "model*.safetensors"]
        folder = snapshot(allow_patterns=wanted, ignore_patterns=["*/*.json", "*/*.safetensors"])
        if not any(Path(folder).glob("model*.safetensors")):
            snapshot(allow_patterns=["pytorch_model*.bin"])
        if not Path(folder, "tokenizer.json").is_file():
            snapshot(allow_patterns=["merges.txt"])
        return folder

    return download(model, _read_arch, fetch)
