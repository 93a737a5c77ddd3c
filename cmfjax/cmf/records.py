"""The rules that skill records and the router must meet before a file opens."""

from collections import Counter, defaultdict
from typing import Any

from cmfjax._io.files import Json
from cmfjax.cmf.directory import Entry
from cmfjax.cmf.encoder import ENCODER, check_encoder, router_layer
from cmfjax.cmf.kinds import KINDS
from cmfjax.cmf.kinds.kind import Contents, require
from cmfjax.errors import FormatError

RESERVED_IDS = ("backbone", "none", "auto", "@backbone")
_V2_FIELDS = ("bound", "state_effect", "status", "gate", "origin", "prompt_contract")


def check_records(contents: Contents) -> None:
    header = contents.header
    check_encoder(header, contents.entries)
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
            require(count == 1, f"skill {skill_id!r} is listed twice")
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
    name, genome = skill.get("kind"), contents.header.get("genome")
    require(name in (None, *KINDS), f"its kind must be one of {', '.join(KINDS)}, not {name!r}")
    foreign = [kind.field for kind in KINDS.values() if kind.name != name]
    for field in foreign if name else (*foreign, *_V2_FIELDS):
        require(skill.get(field) in (None, []), f"a {name or 'v1'} record cannot have {field!r}")
    if name is None:
        return
    valid_id = skill["id"] and "." not in skill["id"] and skill["id"] not in RESERVED_IDS
    require(valid_id, f"an id must be non-empty, without a dot and none of {RESERVED_IDS}")
    for field in ("bound", "state_effect", KINDS[name].field):
        require(skill.get(field), f"it has no {field!r}")
    bound = skill["bound"]
    require(
        genome
        and (bound["genome_id"], bound["generation"]) == (genome["id"], genome["generation"])
        and int(bound["master_trunk_hash"], 16) == int(genome["master_trunk_hash"], 16),
        "it is bound to a genome that this file does not hold",
    )
    KINDS[name].check(contents, skill, tensors, earlier)


def _check_router(header: Json) -> None:
    router = header.get("router")
    if router is None:
        return
    layer = router["phi"]["layer"]
    require(layer < header["arch"]["num_layers"], f"the router's layer {layer} is out of range")
    require(router["margin"] >= 0, "the router's margin is negative")
    scored = [s for s in header.get("skills", []) if s.get("kind") and s.get("selection")]
    for owner, descriptor in [("the backbone", router["base"])] + [
        (f"skill {skill['id']!r}", skill["selection"]) for skill in scored
    ]:
        require(
            (descriptor["metric"], descriptor["phi_layer"]) == ("mse_unit", layer),
            f"the descriptor of {owner} must use mse_unit at the router's layer {layer}",
        )
    if router_layer(header) == ENCODER:
        require(header.get("encoder"), "its router reads an encoder, which it does not hold")
        return
    for skill in scored:
        require(
            all(layer < touched for touched in skill.get("layers", [])),
            f"the router's layer {layer} must lie below the layers of skill {skill['id']!r}",
        )


def origin_field(record: Json, name: str) -> Any:
    """One of our additions to a skill. They live in `origin`, which cortiq keeps as it is."""
    origin = record.get("origin")
    return origin.get(name) if isinstance(origin, dict) else None
