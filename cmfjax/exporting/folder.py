"""Writing a file's backbone, alone or merged with one skill, as a Hugging Face folder."""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, staging, write_json
from cmfjax.cmf import dtypes
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.kinds import LABELS, LORA, kind_of
from cmfjax.cmf.kinds.kind import Overlay
from cmfjax.cmf.status import Status
from cmfjax.cmf.versions import current_id
from cmfjax.data import builtin
from cmfjax.data.rows import shuffled
from cmfjax.engine.scoring import agreement
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.exporting.config import config_from_file
from cmfjax.exporting.gguf import check_gguf, write_gguf
from cmfjax.exporting.peft import write_peft
from cmfjax.exporting.template import standalone_template
from cmfjax.model.chat.frame import RAW, Frame
from cmfjax.model.hf.chat_files import recommended_sampling
from cmfjax.model.hf.families import spelling_of
from cmfjax.model.hf.tensor_names import TOKEN_TABLE, exported_names
from cmfjax.model.loading import Loader
from cmfjax.model.nn import layout
from cmfjax.model.settings import Settings

_LIBRARIES = {"hf": "transformers", "peft": "peft", "gguf": "gguf"}
_SHARD_BYTES = 1 << 30
_AGREEMENT_PROMPTS, _AGREEMENT_TOKENS = 64, 24
_TORCH_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def export(
    model: StrPath,
    folder: StrPath,
    skill: str | None = None,
    *,
    general: Sequence[str] | None = None,
    format: str = "hf",
    allow_inactive: bool = False,
) -> Json:
    """Write a new `folder` for transformers (`hf`), `peft` or llama.cpp (`gguf`).

    No stored value is rounded.

    With `skill`, it is merged into the backbone for every request, as there is no router.
    The result and the model card then give its agreement with the backbone on `general` prompts,
    by default some of the built-in gate prompts. A skill that has not passed its gates is
    refused, unless you `allow_inactive`.
    """
    folder, file = Path(folder), cmf.open(model)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; name a new or empty folder")
    skill = skill and current_id(file, skill)
    kind = None if skill is None else kind_of(file.skill(skill))
    if format not in _LIBRARIES:
        raise InputError(f"unknown format {format!r}; choose {', '.join(_LIBRARIES)}")
    if kind is LABELS:
        raise InputError(
            f"{skill!r} is a label skill, which changes no weight: there is nothing to merge"
        )
    if format == "peft" and kind is not LORA:
        raise InputError("the peft format holds one LoRA skill; name it with --skill")
    status = file.skill(skill).get("status", Status.ACTIVE) if skill else Status.ACTIVE
    if status != Status.ACTIVE and not allow_inactive:
        raise InputError(
            f"{skill!r} is not active: its status is {status}. Make it pass its gates, or pass "
            "--allow-inactive"
        )
    loader = Loader(file, Settings.resolve())
    frame = loader.frame_of(skill)
    if format == "gguf":
        check_gguf(file.header["arch"], loader.config, frame)
    if loader.mask and not all(bits.all() for bits in loader.mask.bits().values()):
        raise UnsupportedError(
            f"{model} runs under the mask {loader.mask.name!r}, which transformers cannot"
        )
    sources = {name: name for name in file.tensors if is_trunk(name) and not layout.is_unused(name)}
    overlay = loader.overlay(skill)
    sources |= overlay.replaced
    stored = {file.tensors[name].dtype for name in sources.values()}
    stored |= {"f32"} if overlay.adapted else set()
    dtype = stored.pop() if len(stored) == 1 and stored <= dtypes.FLOATS.keys() else "f32"
    tokens = _special_tokens(file, frame)
    config = config_from_file(file) | tokens | {"dtype": _TORCH_DTYPES[dtype]}

    summary: Json = {
        "out": str(folder),
        "skill": skill,
        "dtype": dtype,
        "agreement": None,
        "format": format,
    }
    summary["notice"] = "These are the backbone's weights, with no skill and no router."
    if skill is not None:
        summary |= _measure(loader, skill, general)
    if status != Status.ACTIVE:
        summary["notice"] += f" The skill is not active: its status was {status}."
    tensors = {
        name: partial(_values, file, overlay, dtype, source) for name, source in sources.items()
    }
    with staging(folder) as staged, _explaining_full_disk(folder):
        staged.mkdir()
        if format == "gguf":
            source = frame.dialect.template.source
            template = None if frame.contract == RAW else standalone_template(frame, source)
            write_gguf(
                staged / "model.gguf",
                file.header["arch"],
                loader.config,
                tensors,
                frame,
                template,
                tokens,
            )
        else:
            _write_tokenizer(frame, tokens, staged)
            if layout.SENTENCEPIECE in file.tensors:
                (staged / layout.SENTENCEPIECE).write_bytes(file.raw(layout.SENTENCEPIECE).data)
        if skill and format == "peft":
            write_peft(file, skill, staged)
        elif format == "hf":
            _write_weights(file, tensors, dtype, staged)
            write_json(staged / "config.json", config)
            write_json(staged / "generation_config.json", recommended_sampling(file) | tokens)
        (staged / "README.md").write_text(_model_card(file, frame, summary), "utf-8")
        for written in staged.glob("*.*"):  # some were made private
            shutil.copymode(staged / "README.md", written)
        staged.replace(folder.resolve())
    return summary


@contextmanager
def _explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise InputError(f"cannot write {folder}: {error}") from None


def _measure(loader: Loader, skill: str, general: Sequence[str] | None) -> Json:
    built_in = shuffled(builtin.general_splits()["gate"])
    texts = general or [row.prompt for row in built_in[:_AGREEMENT_PROMPTS]]
    room = loader.config.max_positions - _AGREEMENT_TOKENS
    framed = map(loader.frame_of(skill).encode_prompt, texts)
    prompts = [ids for ids in framed if general or len(ids) <= room]
    if not prompts:
        raise InputError("no built-in prompt fits this model's context; pass --general")
    measured = agreement(loader.load(), loader.load(skill), prompts, _AGREEMENT_TOKENS)
    notice = (
        "This export has no router, so the skill answers every request. G2 and G3 do not apply: "
        f"general behaviour has changed. On {measured['tokens']} tokens of the backbone's replies "
        f"to {measured['prompts']} {'given' if general else 'built-in, model-written'} general "
        f"prompts, its top token agrees with the backbone's at {measured['rate']:.3f} "
        f"(95% interval {measured['lower95']:.3f} to {measured['upper95']:.3f})."
    )
    return {"agreement": measured, "notice": notice}


def _special_tokens(file: cmf.CmfFile, frame: Frame) -> Json:
    settings = file.header.get("tokenizer_config") or {}
    ids = {key: settings.get(key) for key in ("bos_token_id", "pad_token_id")}
    return ids | {"eos_token_id": list(frame.stop_ids) or None}


def _values(file: cmf.CmfFile, overlay: Overlay, dtype: str, name: str) -> np.ndarray:
    if name in overlay.adapted:
        a, b, scale = overlay.adapted[name]
        return file.dequantize(name) + np.float32(scale) * file.dequantize(b) @ file.dequantize(a)
    if dtype == "f32":
        return file.dequantize(name)
    return file.raw(name).view(dtypes.FLOATS[dtype]).reshape(file.tensors[name].shape)


def _write_weights(
    file: cmf.CmfFile, tensors: Mapping[str, Callable[[], np.ndarray]], dtype: str, folder: Path
) -> None:
    parts = exported_names(tensors, spelling_of(file.header["arch"]))

    def joined(name: str) -> np.ndarray:
        arrays = [tensors[part]() for part in parts[name]]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, int(name == TOKEN_TABLE))

    shards: list[list[str]] = [[]]
    filled = total = 0
    for name in parts:
        count = sum(math.prod(file.tensors[part].shape) for part in parts[name])
        size = count * dtypes.FLOATS[dtype].itemsize
        if filled and filled + size > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled, total = filled + size, total + size
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = "" if len(shards) == 1 else f"-{number:05}-of-{len(shards):05}"
        path = folder / f"model{part}.safetensors"
        save_file({name: joined(name) for name in names}, path, {"format": "pt"})
        weight_map |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def _write_tokenizer(frame: Frame, ids: Json, folder: Path) -> None:
    (folder / "tokenizer.json").write_bytes(frame.tokenizer_json)
    ids = ids | {"eos_token_id": next(iter(frame.stop_ids), None)}
    names = {
        key.removesuffix("_id"): frame.tokenizer.id_to_token(i)
        for key, i in ids.items()
        if i is not None
    }
    variables = frame.dialect.template.variables
    # The template may write these, so its own spelling wins over that of the stop token.
    names |= {
        name: str(text) for name, text in variables.items() if name.endswith("_token") and text
    }
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | names
    )
    if frame.contract != RAW:
        template = standalone_template(frame, frame.dialect.template.source)
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    if source := frame.dialect.template.tool_source:
        (folder / "additional_chat_templates").mkdir()
        template = standalone_template(frame, source)
        (folder / "additional_chat_templates/tool_use.jinja").write_text(template, "utf-8")


def _model_card(file: cmf.CmfFile, frame: Frame, summary: Json) -> str:
    # Names come from the file, so they go in a code block, where they are not markup.
    facts = {"file": file.path.name, "skill": summary["skill"], "trunk_sha256": file.trunk_sha256}
    facts |= {"frame": frame.contract, "system_prompt": frame.habits and frame.habits.system}
    block = "".join(f"    {line}\n" for line in json.dumps(facts, indent=2).splitlines())
    return (
        f"---\nlibrary_name: {_LIBRARIES[summary['format']]}\n"
        "pipeline_tag: text-generation\n---\n\n"
        f"# Exported by cmfjax\n\n{block}\n{summary['notice']}\n\n"
        "The original model's licence still applies.\n"
    )
