"""`audit`: a reviewer's own rerun of a file's evidence.

What the file stores is only ever a claim to check. It can fail an audit, and never pass one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import cmfjax
from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, sha256_file, sha256_json
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.kinds import kind_of
from cmfjax.cmf.status import Status
from cmfjax.data import Row, read_examples, read_prompts
from cmfjax.data.builtin import general_splits
from cmfjax.data.columns import USUAL, Columns
from cmfjax.data.splits import refuse_reuse
from cmfjax.errors import FormatError, InputError
from cmfjax.gates import table
from cmfjax.gates.checks.growth_eval import growth_eval
from cmfjax.gates.checks.identity import LONG_TOKENS
from cmfjax.gates.checks.trunk import Trunk, compare_trunk
from cmfjax.gates.fingerprint import Fingerprint
from cmfjax.gates.gate import Gate, Metric, Sample, Trial, gate_lanes, without_skills
from cmfjax.gates.uses import recorded_uses, set_digest
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.fitting.thresholds import FALSE_ACCEPT_BOUND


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
    metric: str | Metric = "auto",
    min_score: float | None = None,
    allow_incomplete: bool = False,
    frame: str | None = None,
    columns: Columns = USUAL,
    progress: Progress = silent,
) -> Json:
    """Compare the trunk of `path` with the original model `base`, and rerun the gates.

    The verdict is `pass`. `complete` is false if some gate could not be rerun, and then so is the
    verdict, unless you `allow_incomplete`.

    Args:
        general: Prompts that no skill should take. By default, the built-in gate prompts.
        examples: By skill, the reviewer's own examples, for recall and quality.
        max_error: The relative error to allow in any row of a tensor that another tool quantised.
        metric: The quality gate's. One that the file names is never run.
        min_score: Likewise. A lower one that the file records is not taken on trust.
        tokens: How many greedy tokens G2 compares after each prompt. It follows some for 32.
        frame: The backbone's frame. By default, the one that `run` uses.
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
    lanes = gate_lanes(file, frame=frame)

    damage, trunk = cmf.verify(file), compare_trunk(file, original, max_error, progress)
    checks = [
        _check("hashes", not damage, _first(damage) or "every stored hash matches its bytes"),
        _check("trunk", trunk["pass"], _first(trunk["problems"]) or _likeness(trunk), None, trunk),
        *_stored_gates(lanes),
    ]
    if trunk["pass"]:
        prompts = Sample(lanes, rows, progress=progress)
        reference = without_skills(
            lanes, frame=frame
        )  # the trunk is known by now to be the original's
        trial = Trial(
            prompts,
            prompts,
            "",
            reference,
            false_accept_bound,
            tokens,
            metric=metric,
            min_score=min_score,
            trust_sidecar=False,
        )
        checks += [*_general_gates(trial), *_skill_gates(trial, own)]
    else:
        checks.append(Check("gates", "not_run", "they mean nothing on another trunk"))
    complete = all(check.status != "not_run" for check in checks)
    return {
        "version": 1,
        "tool": f"cmfjax {cmfjax.__version__}",
        "pass": all(check.status != "fail" for check in checks) and (complete or allow_incomplete),
        "complete": complete,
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


def _read_own(file: cmf.CmfFile, name: str, source: StrPath, columns: Columns) -> list[Row]:
    gates = [gate for gate in table.required(file.skill(name)) if gate.per_skill]
    if not gates:
        raise InputError(f"skill {name!r} is not routed, so no gate of its needs examples")
    with_responses = any(gate.needs_responses for gate in gates)
    return (read_examples if with_responses else read_prompts)(source, columns)


def _refuse_admitted_reuse(file: cmf.CmfFile, rows: Sequence[Row]) -> None:
    # Reused prompts are refused and not dropped, or a sidecar could hide those that go wrong.
    with suppress(FormatError):
        if evidence := Evidence.of(file):
            refuse_reuse(rows, evidence.used, stored=True)


def _stored_gates(lanes: Lanes) -> Iterator[Check]:
    """An active skill must hold passing reports that were made for these very bytes."""
    active = [s for s in lanes.file.skills.values() if s.get("kind") and Status.ACTIVE.holds(s)]
    current = Fingerprint.of(lanes.file)
    for skill in active:
        results, problems = table.stored(skill), []
        for name in kind_of(skill).gates:
            if name not in results:
                problems.append(f"it is active with no {name} report")
            elif not results[name].passed:
                problems.append(f"it is active although {name} failed")
            elif why := results[name].mismatch(current, skill["id"]):
                problems.append(f"its {name} report {why}")
        summary = _first(problems) or "its reports pass, and name this trunk, skill and router"
        yield _check("stored_gates", not problems, summary, skill["id"], {"problems": problems})


def _run(gate: Gate, trial: Trial) -> Check:
    result = gate.run(trial)
    report = {k: v for k, v in result.report.items() if k != "rows" or not gate.uses_router}
    return _check(gate.name, result.passed, result.evidence, trial.skill or None, report)


def _general_gates(trial: Trial) -> Iterator[Check]:
    lanes, rows, growth, left_out = trial.candidate, trial.general.rows, None, ""
    compared = trial
    if any(lanes.growth.mounted(lanes.file.header, n) for n in range(lanes.config.layers)):
        growth = growth_eval(
            lanes.file, rows, lanes.growth, max(trial.identity_tokens, LONG_TOKENS)
        )
        untouched = [rows[index] for index in growth["no_hit_indices"]]
        compared = replace(trial, general=replace(trial.general, rows=untouched))
        left_out = f"; {growth['hits']} more touched a grown expert, and may have changed"
    g2 = _run(table.G2, compared)
    yield replace(g2, summary=g2.summary + left_out, report=(g2.report or {}) | {"growth": growth})

    routed = (lanes.file.skill(name) for name in lanes.policy.candidates)
    for gate in dict.fromkeys(gate for skill in routed for gate in table.required(skill)):
        # Comparing the trunk with the original has done G1's work.
        if not gate.per_skill and gate not in (table.G1, table.G2):
            yield _run(gate, trial)


def _skill_gates(trial: Trial, own: Mapping[str, Sequence[Row]]) -> Iterator[Check]:
    policy = trial.candidate.policy
    for name, skill in trial.candidate.file.skills.items():
        if not (name in policy.candidates or name in own or Status.ACTIVE.holds(skill)):
            continue
        its_trial = replace(trial, skill=name, own=replace(trial.own, rows=own.get(name, [])))
        for gate in (gate for gate in table.required(skill) if gate.per_skill):
            if gate.uses_router and name not in policy.candidates:
                why = policy.obstacle or f"its status is {skill.get('status')}"
                yield Check(gate.name, "fail", f"the router never picks it: {why}", name)
            elif name in own:
                yield _run(gate, its_trial)
            else:
                wanted = f"needs your own examples: --examples {name}=FILE"
                yield Check(gate.name, "not_run", wanted, name)
