"""A Hugging Face checkpoint, from a folder or the hub, read one tensor at a time."""

import re
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from cmfjax._io.files import Json, StrPath, read_json_object
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.chat.frames import Frames
from cmfjax.model.hf.chat_files import read_chat_files, read_generation
from cmfjax.model.hf.import_config import arch_from_config, rope_settings, text_config
from cmfjax.model.hf.stored_tensors import StoredTensor, list_tensors

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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
        """Read the settings and the list of tensors. A hub id, or `id@revision`, is downloaded."""
        local = Path(model).is_dir()
        folder = Path(model) if local else _download(str(model))
        arch, rope = _read_arch(folder / "config.json", model)
        return cls(
            name=folder.resolve().name if local else str(model).partition("@")[0],
            revision=None if local else folder.name,
            arch=arch,
            rope_settings=rope,
            frames=read_chat_files(folder),
            generation=read_generation(folder),
            tensors=list_tensors(folder, arch),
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
    name, _, pinned = model.partition("@")
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"{model} is neither a model folder nor a hub id such as owner/name")
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # The config comes first, so that an unsupported model costs no large download.
        config = Path(hf_hub_download(name, "config.json", revision=pinned or None))
        _read_arch(config, model)
        # Its folder is named for its commit, which the weights must share.
        download = partial(snapshot_download, name, revision=config.parent.name)
        wanted = ["*.json", "*.jinja", "model*.safetensors"]
        folder = Path(
            download(allow_patterns=wanted, ignore_patterns=["*/*.json", "*/*.safetensors"])
        )
        if not any(folder.glob("model*.safetensors")):
            download(allow_patterns=["pytorch_model*.bin"])
        if not (folder / "tokenizer.json").is_file():
            download(allow_patterns=["tokenizer.model", "merges.txt"])
        return folder
    except (InputError, UnsupportedError):
        raise
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated; accept its terms and run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {pinned!r}") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{model} is neither a folder here nor a model on the hub") from None
    except Exception as error:  # the hub client passes on whatever its HTTP library raises
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{model} is no folder here, and cannot be downloaded: {cause}") from None
