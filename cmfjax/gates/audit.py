"""`audit`: a reviewer's own rerun of a file's evidence.

What the file stores is only ever a claim to check. It can fail an audit, and never pass one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import cmfjax
from cmfjax import cmf
from cmfjax.cmf.directory import is_trunk
from cmfjax.data import Row, read_examples, read_prompts
from cmfjax.data.builtin import general_splits
from cmfjax.data.columns import USUAL, Columns
from cmfjax.data.splits import refuse_reuse
from cmfjax.errors import FormatError, InputError
from cmfjax.files import Json, StrPath, sha256_file, sha256_json
from cmfjax.gates.activation import REQUIRED_GATES, passed
from cmfjax.gates.audit_trunk import Trunk, compare_trunk
from cmfjax.gates.fingerprint import fingerprint, mismatch
from cmfjax.gates.growth_eval import growth_eval
from cmfjax.gates.identity import check_identity
from cmfjax.gates.quality import quality_eval
from cmfjax.gates.route_eval import summarise
from cmfjax.gates.uses import recorded_uses, set_digest
from cmfjax.model.paths import ForwardPath
from cmfjax.progress import Progress, silent
from cmfjax.routing import Decision, Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.thresholds import FALSE_ACCEPT_BOUND, MIN_GENERAL_PROMPTS, MIN_RECALL

_SINGLE_PATH_PROMPTS = 8
_PATHS: tuple[ForwardPath, ...] = ("batched", "single")


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    """`pass`, `fail` or `not_run`."""
    summary: str
    skill: str | None = None
    report: Json | None = None


def audit(
    path: StrPath,
    base: StrPath,
    general: StrPath | None = None,
    examples: Mapping[str, StrPath] | None = None,
    *,
    false_accept_bound: float = FALSE_ACCEPT_BOUND,
    max_error: float = 0.0,
    tokens: int = 4,
    columns: Columns = USUAL,
    progress: Progress = silent,
) -> Json:
    """Compare the trunk of `path` with the original model `base`, and rerun the gates.

    The verdict is `pass`. `complete` is false if some gate could not be rerun.

    Args:
        general: Prompts that no skill should take. By default, the built-in gate prompts.
        examples: By skill, the reviewer's own examples, for recall and quality.
        max_error: The relative error to allow in any row of a tensor that another tool quantised.
        tokens: How many greedy tokens G2 compares after each prompt.
    """
    file, examples = cmf.open(path), dict(examples or {})
    if Path(base).is_file() and Path(base).samefile(path):
        raise InputError(f"{path} cannot vouch for itself; give the original model as --base")
    if general:
        rows = read_prompts(general, columns.if_present() if examples else columns)
    else:
        rows = general_splits()["gate"]
    own = {name: _read_own(file, name, source, columns) for name, source in examples.items()}
    _refuse_admitted_reuse(file, [*rows, *(row for listed in own.values() for row in listed)])
    original = Trunk.open(base)
    # Named here, so that no environment variable can switch a record off.
    lanes = Lanes(file, lookup_mode="answer", growth="active")

    damage, trunk = cmf.verify(file), compare_trunk(file, original, max_error, progress)
    checks = [
        _check("hashes", not damage, _first(damage) or "every stored hash matches its bytes"),
        _check("trunk", trunk["pass"], _first(trunk["problems"]) or _likeness(trunk), None, trunk),
        *_stored_gates(lanes),
    ]
    if trunk["pass"]:
        checks += _general_gates(lanes, rows, false_accept_bound, tokens, progress)
        checks += _skill_gates(lanes, own, progress)
    else:
        checks.append(Check("gates", "not_run", "they mean nothing on another trunk"))
    return {
        "version": 1,
        "tool": f"cmfjax {cmfjax.__version__}",
        "pass": all(check.status != "fail" for check in checks),
        "complete": all(check.status != "not_run" for check in checks),
        "file": {"path": str(path), "sha256": sha256_file(path)},
        "base": {"model": str(base)} | original.describe(),
        "general": _describe_set(file, general, rows),
        "examples": {name: _describe_set(file, examples[name], own[name]) for name in own},
        "skills": {
            name: {key: skill.get(key) for key in ("kind", "status")}
            for name, skill in file.skills.items()
        },
        "checks": [asdict(check) for check in checks],
    }


def _check(
    name: str, ok: bool, summary: str, skill: str | None = None, report: Json | None = None
) -> Check:
    return Check(name, "pass" if ok else "fail", summary, skill, report)


def _first(problems: Sequence[str]) -> str:
    more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return "".join(problems[:1]) + more


def _likeness(trunk: Json) -> str:
    if trunk["exact"] == trunk["tensors"]:
        return f"all {trunk['tensors']} tensors equal the original's, bit for bit"
    return (
        f"of {trunk['tensors']} tensors, {trunk['exact']} are exact, {trunk['reproduced']} are the "
        f"original's encoded again and {trunk['within_max_error']} lie within --max-error; "
        f"relative error {trunk['relative_error']:.3g}"
    )


def _describe_set(file: cmf.CmfFile, source: StrPath | None, rows: Sequence[Row]) -> Json:
    digest = sha256_file(source) if source else sha256_json([row.prompt for row in rows])
    name, uses = set_digest(rows), recorded_uses(file.header.get("lineage", []))
    return {
        "source": str(source or "built-in"),
        "sha256": digest,
        "n": len(rows),
        "prompt_set": name,
        "uses_in_lineage": len({candidate for used, candidate in uses if used == name}),
    }


def _gates_of(skill: Json) -> Sequence[str]:
    return REQUIRED_GATES[skill.get("kind") or "ffn_replace"]


def _read_own(file: cmf.CmfFile, name: str, source: StrPath, columns: Columns) -> list[Row]:
    gates = _gates_of(file.skill(name))
    if "g3_recall" not in gates:
        raise InputError(f"skill {name!r} is not routed, so no gate of its needs examples")
    return (read_examples if "quality" in gates else read_prompts)(source, columns)


def _refuse_admitted_reuse(file: cmf.CmfFile, rows: Sequence[Row]) -> None:
    # Reused prompts are refused and not dropped, or a sidecar could hide those that go wrong.
    with suppress(FormatError):
        if evidence := Evidence.of(file):
            refuse_reuse(rows, evidence.used)


def _stored_gates(lanes: Lanes) -> Iterator[Check]:
    """An active skill must hold passing reports that were made for these very bytes."""
    active = [s for s in lanes.file.skills.values() if s.get("kind") and _is_active(s)]
    current = fingerprint(lanes.file) if active else {}
    for skill in active:
        gate, problems = skill.get("gate"), []
        reports = gate.get("gates") if isinstance(gate, dict) else None
        for name in _gates_of(skill):
            report = reports.get(name) if isinstance(reports, dict) else None
            if not isinstance(report, dict):
                problems.append(f"it is active with no {name} report")
            elif not passed(report):
                problems.append(f"it is active although {name} failed")
            elif why := mismatch(report.get("fingerprint"), current, skill["id"], "g3" in name):
                problems.append(f"its {name} report {why}")
        summary = _first(problems) or "its reports pass, and name this trunk, skill and router"
        yield _check("stored_gates", not problems, summary, skill["id"], {"problems": problems})


def _general_gates(
    lanes: Lanes, rows: Sequence[Row], bound: float, tokens: int, progress: Progress
) -> Iterator[Check]:
    decisions = lanes.decide([row.request for row in rows], progress=progress)
    compared: Sequence[int] = range(len(rows))
    left_out = ""
    if any(lanes.growth.mounted(lanes.file.header, n) for n in range(lanes.config.layers)):
        growth = growth_eval(lanes.file, rows, lanes.growth, tokens)
        compared = growth["no_hit_indices"]
        left_out = f"; {growth['hits']} more touched a grown expert, and may have changed"
    else:
        growth = None
    untouched = [(rows[index], decisions[index]) for index in compared]
    g2 = _same_logits(lanes, untouched, tokens, progress)
    yield replace(g2, summary=g2.summary + left_out, report=(g2.report or {}) | {"growth": growth})

    if lanes.policy.candidates:
        report = summarise("backbone", rows, decisions, None, bound)
        del report["rows"]
        summary = (
            f"{report['errors']} of {report['n']} general prompts are diverted: "
            f"upper bound {report['false_accept_upper95']:.4f}; limit {bound}"
        )
        if not report["gate"]["n_ok"]:
            summary += f"; the gate needs {MIN_GENERAL_PROMPTS} different prompts"
        yield _check("g3_false_accepts", passed(report), summary, None, report)


def _same_logits(
    lanes: Lanes, routed: Sequence[tuple[Row, Decision]], tokens: int, progress: Progress
) -> Check:
    """G2, against the trunk with no record at all, which is known by now to be the original's."""
    sample = [pair for pair in routed if pair[1].skill is None][:_SINGLE_PATH_PROMPTS]
    if not sample:
        return Check("g2", "fail", "no general prompt runs on the untouched backbone")
    file = lanes.file
    header = {k: v for k, v in file.header.items() if k not in ("skills", "router", "routing")}
    tensors = {name: entry for name, entry in file.tensors.items() if is_trunk(name)}
    reference = Lanes(replace(file, header=header, tensors=tensors), growth="off")
    batched, single = (
        check_identity(
            reference,
            lanes,
            [row.request for row, _ in pairs],
            [decision for _, decision in pairs],
            tokens,
            path,
            progress,
        )
        for pairs, path in zip((routed, sample), _PATHS, strict=True)
    )
    on_backbone = [index for index, (_, decision) in enumerate(routed) if decision.skill is None]
    same = len(set(on_backbone) - set(batched["differing_indices"]))
    summary = f"{same} of {len(on_backbone)} backbone-routed prompts are bit-identical"
    if taken := sum(decision.decided_by == "key_first" for _, decision in routed):
        summary += f"; key_first took {taken}"
    if not single["g2_pass"]:
        summary += "; some differ when run singly"
    ok = batched["g2_pass"] and single["g2_pass"]
    return _check("g2", ok, summary, None, batched | {"single": single})


def _skill_gates(
    lanes: Lanes, own: Mapping[str, Sequence[Row]], progress: Progress
) -> Iterator[Check]:
    for name, skill in lanes.file.skills.items():
        gates, routable = _gates_of(skill), name in lanes.policy.candidates
        if "g3_recall" not in gates or not (routable or name in own or _is_active(skill)):
            continue
        rows, wanted = own.get(name), f"needs your own examples: --examples {name}=FILE"
        if not routable:
            why = lanes.policy.obstacle or f"its status is {skill.get('status')}"
            yield Check("g3_recall", "fail", f"the router never picks it: {why}", name)
        elif rows:
            decisions = lanes.decide([row.request for row in rows], progress=progress)
            report = summarise(name, rows, decisions)
            del report["rows"]
            summary = f"{report['accepted']} of {report['n']} reach the skill; needs {MIN_RECALL}"
            yield _check("g3_recall", passed(report), summary, name, report)
        else:
            yield Check("g3_recall", "not_run", wanted, name)
        if "quality" in gates and rows:
            report = quality_eval(lanes, rows, name, progress=progress)
            scores = [_central(report[side]) for side in ("skill", "backbone")]
            summary = f"{report['metric']} {scores[0]:.3f}; backbone {scores[1]:.3f}"
            yield _check("quality", passed(report), summary, name, report)
        elif "quality" in gates:
            yield Check("quality", "not_run", wanted, name)


def _is_active(skill: Json) -> bool:
    return skill.get("status") == "active"


def _central(interval: Json) -> float:
    return float(interval["rate"] if "rate" in interval else interval["mean"])
