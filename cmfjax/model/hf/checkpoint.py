"""A Hugging Face checkpoint, from a folder or the hub, read one tensor at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from cmfjax.errors import InputError, UnsupportedError
from cmfjax.files import Json, StrPath, read_json_object
from cmfjax.model.chat.frames import Frames
from cmfjax.model.hf.chat_files import optional_json, read_chat_files, read_generation
from cmfjax.model.hf.import_config import arch_from_config, rope_settings, text_config

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_IMAGE_ENCODER = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_DTYPES = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    part: tuple[int, slice] | None = None
    """Which expert and rows, if the stored tensor is a fused bank."""

    def read(self) -> np.ndarray:
        # Reopened each time, so that pages of tensors already converted are let go.
        with safe_open(self.file, "numpy") as tensors:
            return (
                tensors.get_tensor(self.key)
                if self.part is None
                else tensors.get_slice(self.key)[self.part]
            )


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

    @property
    def tokenizer(self) -> bytes:
        return self.frames.vocabulary.json

    @property
    def tokenizer_config(self) -> Json:
        return self.frames.settings

    @classmethod
    def open(cls, model: StrPath) -> "Checkpoint":
        """Read the settings and the list of tensors. A hub id is downloaded first."""
        local = Path(model).is_dir()
        folder = Path(model) if local else _download(str(model))
        arch, rope = _read_arch(folder / "config.json", model)
        if not (folder / "tokenizer.json").is_file():
            raise UnsupportedError(f"{model} has no tokenizer.json; save it with a fast tokenizer")
        return cls(
            name=folder.resolve().name if local else str(model),
            revision=None if local else folder.name,
            arch=arch,
            rope_settings=rope,
            frames=read_chat_files(folder),
            generation=read_generation(folder),
            tensors=_list_tensors(folder),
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
    if not _HUB_ID.fullmatch(model):
        raise InputError(f"{model} is neither a model folder nor a hub id such as owner/name")
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # The config comes first, so that an unsupported model costs no large download.
        _read_arch(Path(hf_hub_download(model, "config.json")), model)
        wanted = ["*.json", "*.jinja", "model*.safetensors"]
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except (InputError, UnsupportedError):
        raise
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated; accept its terms and run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{model} is neither a folder here nor a model on the hub") from None
    except Exception as error:  # the hub client passes on whatever its HTTP library raises
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{model} is no folder here, and cannot be downloaded: {cause}") from None


def _list_tensors(folder: Path) -> dict[str, StoredTensor]:
    shards = optional_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    tensors = {}
    for file in [folder / Path(name).name for name in sorted(set(shards)) or ["model.safetensors"]]:
        if not file.is_file():
            raise InputError(f"{file} is missing; only safetensors checkpoints can be read")
        try:
            with safe_open(file, "numpy") as stored:
                slices = {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118
                listing = {key: (s.get_dtype(), tuple(s.get_shape())) for key, s in slices.items()}
        except (SafetensorError, OSError) as error:
            raise InputError(f"{file} is not a whole safetensors file: {error}") from None
        for key, (dtype, shape) in listing.items():
            if dtype not in _DTYPES:
                raise UnsupportedError(f"{file}: tensor {key} has the unsupported dtype {dtype}")
            for name, tensor in _under_cmf_names(StoredTensor(file, key, _DTYPES[dtype], shape)):
                if name in tensors:
                    raise InputError(f"{file}: tensor {name} is stored twice")
                tensors[name] = tensor
    return tensors


def _under_cmf_names(stored: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """A fused expert bank becomes one tensor for each matrix, and an image encoder is left out."""
    if _IMAGE_ENCODER.match(stored.key):
        return
    name = stored.key.removeprefix("language_model.").replace("model.language_model.", "model.")
    bank, _, fused = name.rpartition(".")
    if not bank.endswith(".mlp.experts") or fused not in _FUSED or len(stored.shape) != 3:
        yield name, stored
        return
    experts, rows, columns = stored.shape
    rows //= len(_FUSED[fused])
    for expert in range(experts):
        for index, matrix in enumerate(_FUSED[fused]):
            part = (expert, slice(index * rows, (index + 1) * rows))
            yield (
                f"{bank}.{expert}.{matrix}.weight",
                replace(stored, shape=(rows, columns), part=part),
            )
