"""Building a lookup record, and changing its policy."""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, publish_copy, refuse_existing, staging
from cmfjax.cmf.genome import add_event
from cmfjax.cmf.kinds import kind_of
from cmfjax.cmf.kinds.lookup import LOOKUP, POLICIES
from cmfjax.cmf.status import make_stale
from cmfjax.errors import InputError
from cmfjax.routing.descriptors import covers_key_first
from cmfjax.routing.evidence import find_sidecar
from cmfjax.routing.lookup.table import Table
from cmfjax.routing.lookup.words import is_strong, key_hash, key_words, stem
from cmfjax.skills.lookup.entries import TableEntry
from cmfjax.skills.lookup.keys import assign_keys


def build_lookup(
    base: StrPath,
    entries: Sequence[TableEntry],
    skill_id: str,
    out: StrPath,
    *,
    langs: Sequence[str] | None = None,
    name: str | None = None,
    on_duplicate: str = "error",
    stop_list: Collection[str] = (),
    policy: str = "router_and_key",
    overwrite: bool = False,
) -> Json:
    """Write `out`: a copy of the genome `base` with the table appended, in quarantine."""
    _check_policy(policy)
    refuse_existing(out, overwrite)
    file, out = cmf.open(base), Path(out)
    if not file.header.get("genome"):
        raise InputError(f"{base} is not a sealed genome; make one with `cmfjax convert`")
    seen = sorted({lang for entry in entries for lang in entry.cards})
    for lang in set(langs or ()) - set(seen):
        raise InputError(f"no entry has the language {lang!r}; the table has {', '.join(seen)}")
    langs = list(langs or seen)
    owners, dropped = assign_keys(entries, stop_list, on_duplicate)
    fields = sorted(
        {f for e in entries for lang in langs for f in e.cards.get(lang, {}).get("fields", {})}
    )
    table = {
        "entries": len(entries),
        "keys": len(owners),
        "key_norm": "cmf-key-v2",
        "langs": langs,
        "fields": fields,
        "policy": policy,
    }
    record = LOOKUP.new_record(
        file.header, skill_id, None, name=name or skill_id, origin={}, lookup=table
    )
    with staging(out) as staged:
        shutil.copyfile(base, staged)
        cmf.append_skill(staged, record, _tensors(skill_id, entries, owners, langs))
        if (sidecar := find_sidecar(file)) and not (out.parent / sidecar.name).exists():
            publish_copy(sidecar, out.parent)
        staged.replace(out)
    unreachable = sorted(set(range(len(entries))) - set(owners.values()))
    return table | {
        "out": str(out),
        "id": skill_id,
        "status": record["status"],
        "strong_keys": sum(is_strong(key.split()) for key in owners),
        "dropped_keys": dropped,
        "lines_without_keys": [entries[index].line for index in unreachable],
    }


def _tensors(
    skill_id: str, entries: Sequence[TableEntry], owners: dict[str, int], langs: Sequence[str]
) -> list[cmf.Tensor]:
    slots = []
    for entry in entries:
        for position, lang in enumerate(langs):
            card = entry.cards.get(lang, {"card": "", "fields": {}})
            # Readers stem only keys that some slot spells out, literally and not as escapes.
            spelled = {"keys": entry.keys} if position == 0 else {}
            slots.append(json.dumps(card | spelled, ensure_ascii=False).encode(errors="replace"))
    hashes = sorted((key_hash(key.split()), entry) for key, entry in owners.items())
    arrays = {
        "keys.hash": ("u64", np.array([digest for digest, _ in hashes], np.uint64)),
        "keys.entry": ("u32", np.array([entry for _, entry in hashes])),
        "entries.off": ("u64", np.cumsum([0, *map(len, slots)])),
        "text": ("u8", np.frombuffer(b"".join(slots), np.uint8)),
    }
    return [
        cmf.Tensor(f"skill.{skill_id}.lookup.{leaf}", *stored) for leaf, stored in arrays.items()
    ]


def count_keys(
    path: StrPath, skill_id: str, prompts: Sequence[str], strong_only: bool
) -> Counter[str]:
    """For each key of the table, how many of `prompts` it would answer."""
    table = Table(cmf.open(path), skill_id)
    found = filter(None, map(table.find, prompts))
    return Counter(match.key for match in found if is_strong(match.words) or not strong_only)


def set_lookup_policy(
    path: StrPath, skill_id: str, policy: str, *, keep_gate: bool = False
) -> Json:
    """Switch a table's policy. An active table needs a new gate for `key_first`, unless kept."""
    _check_policy(policy)
    record = cmf.open(path).skill(skill_id)
    if kind_of(record) is not LOOKUP:
        raise InputError(f"skill {skill_id!r} is not a lookup record")
    before, status = record["lookup"].get("policy") or "router_and_key", record.get("status")
    uncovered = policy == "key_first" != before and not covers_key_first(
        record.get("gate"), skill_id
    )
    changed = record | {"lookup": record["lookup"] | {"policy": policy}}
    if uncovered and not keep_gate:
        make_stale(changed)
    detail = {
        "id": skill_id,
        "policy_from": before,
        "policy_to": policy,
        "status_from": status,
        "status_to": changed.get("status"),
        "keep_gate": keep_gate,
    }

    def edit(header: Json) -> None:
        if record not in header["skills"]:
            raise InputError(f"{path} changed meanwhile; run this again")
        header["skills"][header["skills"].index(record)] = changed
        add_event(header, "lookup_policy", detail)

    if policy != before:
        cmf.update_header(path, edit)
    return detail | {"file": str(path), "changed": policy != before}


def _check_policy(policy: str) -> None:
    if policy not in POLICIES:
        raise InputError(f"unknown policy {policy!r}; choose {' or '.join(POLICIES)}")


def keys_behind(found: Collection[str], entries: Sequence[TableEntry]) -> list[str]:
    """Every stored spelling that matches one of the `found` phrases, exactly or by stem."""

    def stems(text: str) -> tuple[str, ...]:
        return tuple(map(stem, key_words(text)))

    wanted = set(map(stems, found))
    return sorted({key for entry in entries for key in entry.keys if stems(key) in wanted})
