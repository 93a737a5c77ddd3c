"""The rules that skill records and the router must meet before a file opens."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from cmfjax.cmf.directory import Entry
from cmfjax.cmf.lora import check_lora
from cmfjax.errors import FormatError
from cmfjax.files import Json

RESERVED_IDS = ("backbone", "none", "auto", "@backbone")
LOOKUP_POLICIES = ("router_and_key", "key_first")
_OWN_FIELD = {
    "ffn_replace": "overrides",
    "expert_append": "experts",
    "lookup": "lookup",
    "lora": "lora",
}
_V2_FIELDS = ("bound", "state_effect", "status", "gate", "origin", "prompt_contract")
_FFN_TENSOR = re.compile(r"model\.layers\.([0-9]{1,9})\.mlp\..+")


@dataclass(frozen=True)
class Contents:
    header: Json
    entries: Mapping[str, Entry]
    payload: Callable[[str], np.ndarray]


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def check_records(contents: Contents) -> None:
    header = contents.header
    skills = header.get("skills", [])
    owned: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in contents.entries.items():
        if name.startswith("skill."):
            owner, _, leaf = name.removeprefix("skill.").partition(".")
            owned[owner][leaf] = entry
    strict = any(header.get(key) for key in ("genome", "router", "lineage", "segments"))
    if strict or any(skill.get("kind") for skill in skills):
        ids = Counter(skill["id"] for skill in skills)
        for skill_id, count in ids.items():
            _require(count == 1, f"skill {skill_id!r} is listed twice")
        for owner in owned.keys() - {skill_id.partition(".")[0] for skill_id in ids}:
            raise FormatError(f"tensors under 'skill.{owner}' have no skill record")
    for index, skill in enumerate(skills):
        try:
            _check_record(contents, skill, owned[skill["id"]], skills[:index])
        except FormatError as error:
            raise FormatError(f"skill {skill['id']!r}: {error}") from None
    _check_router(header)


def _check_record(
    contents: Contents, skill: Json, tensors: dict[str, Entry], earlier: list[Json]
) -> None:
    kind, genome = skill.get("kind"), contents.header.get("genome")
    foreign = [field for owner, field in _OWN_FIELD.items() if owner != kind]
    for field in foreign if kind else (*foreign, *_V2_FIELDS):
        _require(skill.get(field) in (None, []), f"a {kind or 'v1'} record cannot have {field!r}")
    if kind is None:
        return
    valid_id = skill["id"] and "." not in skill["id"] and skill["id"] not in RESERVED_IDS
    _require(valid_id, f"an id must be non-empty, without a dot and none of {RESERVED_IDS}")
    for field in ("bound", "state_effect", _OWN_FIELD[kind]):
        _require(skill.get(field), f"it has no {field!r}")
    bound = skill["bound"]
    _require(
        genome
        and (bound["genome_id"], bound["generation"]) == (genome["id"], genome["generation"])
        and int(bound["master_trunk_hash"], 16) == int(genome["master_trunk_hash"], 16),
        "it is bound to a genome that this file does not hold",
    )
    if kind == "lora":
        check_lora(skill, tensors, contents.entries)
        return
    _check_state_effect(contents.header["arch"], skill)
    if kind == "ffn_replace":
        _check_ffn_replace(contents, skill, tensors)
    elif kind == "expert_append":
        _check_expert_append(contents, skill, tensors, earlier)
    else:
        _check_lookup(contents, skill, tensors)


def _check_state_effect(arch: Json, skill: Json) -> None:
    layers, effect = skill.get("layers", []), skill["state_effect"]
    _require(len(set(layers)) == len(layers), "it lists a layer twice")
    _require(all(layer < arch["num_layers"] for layer in layers), "a layer is out of range")
    _require(bool(layers) != (skill["kind"] == "lookup"), "only a lookup record has no layers")
    first = min(layers, default=0)
    switches = ["sequence_start"] if layers else ["transparent"]
    only_last = first == arch["num_layers"] - 1 and arch.get("num_loops", 1) == 1
    if skill["kind"] == "ffn_replace" and only_last:
        switches.append("transparent")
    _require(
        effect["first_affected_layer"] == first
        and effect["switch"] in switches
        and not effect.get("state_bytes_added"),
        f"its state_effect must be layer {first}, {' or '.join(switches)}, 0 bytes",
    )


def _check_ffn_replace(contents: Contents, skill: Json, tensors: dict[str, Entry]) -> None:
    names = sorted(override["name"] for override in skill["overrides"])
    _require(names == sorted(tensors), "its overrides and its tensors do not pair up")
    touched = set()
    for override in skill["overrides"]:
        name = override["name"]
        trunk, match = contents.entries.get(name), _FFN_TENSOR.fullmatch(name)
        if trunk is None or match is None:
            raise FormatError(f"{name} is not an FFN tensor of the trunk")
        _require(tensors[name].shape == trunk.shape, f"{name} must have shape {list(trunk.shape)}")
        if contents.header["genome"]["encoding"] == "f32":
            _require(int(override["base_hash"], 16) == trunk.hash, f"{name} has another base")
        touched.add(int(match[1]))
    _require(touched == set(skill["layers"]), f"its layers must be {sorted(touched)}")


def _check_expert_append(
    contents: Contents, skill: Json, tensors: dict[str, Entry], earlier: list[Json]
) -> None:
    arch, experts = contents.header["arch"], skill["experts"]
    moe = arch.get("moe") or {}
    _require(moe.get("router_resonance"), "grown experts need a resonance-routed MoE")
    _require(skill.get("selection") is None, "grown experts take no selection descriptor")
    _require(1 <= experts["count"] <= len(tensors), "its expert count does not fit its tensors")
    _require(0 <= experts["shell_quantile"] <= 1, "shell_quantile must lie in [0, 1]")
    expected: dict[str, tuple[int, ...]] = {}
    for layer in skill["layers"]:
        chain = [other for other in earlier if other.get("experts") and layer in other["layers"]]
        follows_retired = any(other.get("status") == "retired" for other in chain)
        _require(
            skill.get("status") == "retired" or not follows_retired,
            f"it follows a retired record in layer {layer}",
        )
        bank = f"model.layers.{layer}.mlp.experts"
        shapes: dict[str, tuple[int, ...]] = {"desc.bias": (1,), "desc.shell": (1,)}
        for leaf in ("gate_proj.weight", "up_proj.weight", "down_proj.weight", "desc.mu", "desc.u"):
            if trunk := contents.entries.get(f"{bank}.0.{leaf}"):
                shapes[leaf] = trunk.shape
            _require(trunk or leaf == "desc.u", f"the trunk has no {bank}.0.{leaf}")
        basis_size = math.prod(shapes.get("desc.u", (0,)))
        _require(experts["rank"] * arch["hidden_size"] == basis_size, "its rank is not the trunk's")
        first = moe["num_experts"] + sum(other["experts"]["count"] for other in chain)
        for index in range(first, first + experts["count"]):
            expected |= {f"{bank}.{index}.{leaf}": shape for leaf, shape in shapes.items()}
    for name in sorted(expected.keys() | tensors.keys()):
        _require(name in expected, f"it cannot own {name}")
        _require(name in tensors, f"it lacks {name}")
        entry = tensors[name]
        _require(entry.shape == expected[name], f"{name} must have shape {list(expected[name])}")
        if name.endswith(("desc.bias", "desc.shell")):
            finite = entry.dtype == "f32" and np.isfinite(contents.payload(entry.name).view("<f4"))
            _require(finite, f"{name} must be a finite f32")


def _check_lookup(contents: Contents, skill: Json, tensors: dict[str, Entry]) -> None:
    table = skill["lookup"]
    _require(table["entries"] and table["keys"] and table["langs"], "its table is empty")
    for names in (table["langs"], table.get("fields", [])):
        _require(len(set(names)) == len(names), f"the names {names} repeat")
    text_entry = tensors.get("lookup.text")
    layout = {
        "lookup.keys.hash": ("u64", (table["keys"],)),
        "lookup.keys.entry": ("u32", (table["keys"],)),
        "lookup.entries.off": ("u64", (table["entries"] * len(table["langs"]) + 1,)),
        "lookup.text": ("u8", (text_entry.nbytes if text_entry else 0,)),
    }
    found = {leaf: (entry.dtype, entry.shape) for leaf, entry in tensors.items()}
    _require(found == layout, f"its tensors must be {layout}")
    hashes, entries, offsets, text = (
        contents.payload(tensors[leaf].name).view(dtype)
        for leaf, dtype in zip(layout, ("<u8", "<u4", "<u8", "u1"), strict=True)
    )
    _require((hashes[1:] > hashes[:-1]).all(), "its key hashes are not strictly ascending")
    _require(int(entries.max()) < table["entries"], "a key points past the last entry")
    ordered = (offsets[1:] >= offsets[:-1]).all() and int(offsets[-1]) <= len(text)
    _require(ordered, "its text offsets are out of order or out of range")
    try:
        str(text.data, "utf-8")
    except UnicodeDecodeError:
        raise FormatError("its text is not UTF-8") from None
    starts = text[offsets[offsets < len(text)]]
    _require((starts & 0xC0 != 0x80).all(), "a text offset falls inside a character")


def check_lookup_is_writable(contents: Contents, skill: Json) -> None:
    """Writers are stricter than readers: every slot must parse, and the policy be known."""
    policy = skill["lookup"].get("policy")
    _require(policy in (None, *LOOKUP_POLICIES), f"unknown lookup policy {policy!r}")
    prefix = f"skill.{skill['id']}.lookup"
    offsets = contents.payload(f"{prefix}.entries.off").view("<u8").tolist()
    text = contents.payload(f"{prefix}.text").tobytes()
    for slot in range(len(offsets) - 1):
        try:
            card = json.loads(text[offsets[slot] : offsets[slot + 1]])
        except ValueError:
            card = None
        _require(isinstance(card, dict), f"skill {skill['id']!r}: slot {slot} is no JSON object")


def _check_router(header: Json) -> None:
    router = header.get("router")
    if router is None:
        return
    layer = router["phi"]["layer"]
    _require(layer < header["arch"]["num_layers"], f"the router's layer {layer} is out of range")
    _require(router["margin"] >= 0, "the router's margin is negative")
    scored = [s for s in header.get("skills", []) if s.get("kind") and s.get("selection")]
    for owner, descriptor in [("the backbone", router["base"])] + [
        (f"skill {skill['id']!r}", skill["selection"]) for skill in scored
    ]:
        _require(
            (descriptor["metric"], descriptor["phi_layer"]) == ("mse_unit", layer),
            f"the descriptor of {owner} must use mse_unit at the router's layer {layer}",
        )
    for skill in scored:
        _require(
            all(layer < touched for touched in skill.get("layers", [])),
            f"the router's layer {layer} must lie below the layers of skill {skill['id']!r}",
        )
