"""The files of a checkpoint that say how to talk to it."""

from importlib import import_module
from pathlib import Path

from cmfjax import cmf
from cmfjax._io.files import Json, read_bytes, read_json_object
from cmfjax.errors import UnsupportedError
from cmfjax.model.chat.frames import Frames
from cmfjax.model.chat.vocabulary import Vocabulary

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def optional_json(path: Path) -> Json:
    return read_json_object(path) if path.is_file() else {}


def read_generation(folder: Path) -> Json:
    return _sampling(optional_json(folder / "generation_config.json"))


def recommended_sampling(file: cmf.CmfFile) -> Json:
    """What `read_generation` found when the file was converted."""
    provenance = file.header.get("provenance")
    return _sampling(provenance.get("generation") if isinstance(provenance, dict) else None)


def _sampling(config: object) -> Json:
    given = config if isinstance(config, dict) else {}
    return {key: given[key] for key in _SAMPLING if isinstance(given.get(key), int | float)}


def read_chat_files(folder: Path) -> Frames:
    vocabulary = Vocabulary(_tokenizer_json(folder))
    settings = optional_json(folder / "tokenizer_config.json")
    configs = [optional_json(folder / f"{name}.json") for name in ("generation_config", "config")]
    named, templates = _special_tokens(settings), _templates(folder, settings)

    def token_ids(role: str) -> list[int]:
        text = named.get(f"{role}_token")
        found = [vocabulary.tokenizer.token_to_id(text)] if text else []
        for config in configs:
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(i for i in found if isinstance(i, int) and i >= 0))

    header: Json = {"eos_token_ids": token_ids("eos")}
    if template := templates.get("default"):
        header["chat_template"] = template
    header |= {f"{role}_token_id": ids[0] for role in ("bos", "pad") if (ids := token_ids(role))}
    older = _special_tokens(optional_json(folder / "special_tokens_map.json"))
    extras = {"special_tokens": older | named, "tool_template": templates.get("tool_use")}
    return Frames(vocabulary, header, {key: value for key, value in extras.items() if value})


def _tokenizer_json(folder: Path) -> bytes:
    """transformers knows how to make one from each older kind of tokenizer."""
    if (folder / "tokenizer.json").is_file():
        return read_bytes(folder / "tokenizer.json")
    lacking = f"{folder} has no tokenizer.json"
    if not any((folder / name).is_file() for name in ("tokenizer.model", "merges.txt")):
        raise UnsupportedError(f"{lacking}; save it with a fast tokenizer")
    try:
        loaded = import_module("transformers").AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False
        )
        return loaded.backend_tokenizer.to_str().encode()
    except Exception as error:  # it raises whatever its converters do
        raise UnsupportedError(f"{lacking}, and transformers could not make one: {error}") from None


def _special_tokens(settings: Json) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in (settings | (extra if isinstance(extra, dict) else {})).items()
    }
    return {n: text for n, text in tokens.items() if n.endswith("_token") and isinstance(text, str)}


def _templates(folder: Path, settings: Json) -> Json:
    older = optional_json(folder / "chat_template.json")
    listed = settings.get("chat_template") or older.get("chat_template")
    if isinstance(listed, list):
        templates = {item.get("name"): item.get("template") for item in listed}
    else:
        templates = listed if isinstance(listed, dict) else {"default": listed}
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    for name, file in files.items():
        if (folder / file).is_file():
            templates[name] = read_bytes(folder / file).decode(errors="replace")
    return templates
