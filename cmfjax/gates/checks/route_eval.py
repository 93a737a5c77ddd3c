"""G3: few general prompts are diverted to a skill, and most of a skill's own prompts reach it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import jax

from cmfjax._io.files import Json
from cmfjax._io.progress import Progress, silent
from cmfjax._numeric.stats import lower95, upper95
from cmfjax.cmf.kinds.lookup import is_key_first
from cmfjax.cmf.records import origin_field
from cmfjax.data import Row
from cmfjax.data.families import copies_of, near_copies, one_of_each_family
from cmfjax.data.rows import distinct
from cmfjax.errors import InputError
from cmfjax.gates.checks.contexts import describe_contexts, measure_contexts
from cmfjax.gates.checks.follow_ups import describe_follow_ups, measure_follow_ups
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.gates.gate import Gate, Sample, Trial
from cmfjax.gates.leakage import refuse_leaks, router_report
from cmfjax.gates.uses import judged_candidates, set_digest
from cmfjax.routing import Decision, Lanes
from cmfjax.routing.descriptors import covers_key_first
from cmfjax.routing.fitting.thresholds import FALSE_ACCEPT_BOUND, MIN_GENERAL_PROMPTS, MIN_RECALL
from cmfjax.routing.lookup.step import key_first_records

_NEAR_THRESHOLD = 5
MIN_OWN_PROMPTS = 6
"""The fewest on which a paired test can show a skill to be better."""


class _Routing(Gate):
    uses_router = True

    def flaw(self, report: Json, record: Json) -> str | None:
        if flaw := super().flaw(report, record):
            return flaw
        if record["id"] not in (report.get("candidates") or []):
            return "was measured while the skill could not win; pass --include-quarantine"
        if is_key_first(record) and not covers_key_first(report, record["id"]):
            return "was measured without the key_first step"
        return None


class FalseAccepts(_Routing):
    name, title, per_skill = "g3_false_accepts", "G3 false accepts", False
    headline = "Other prompts left alone (G3)"
    command = "route-eval --expect backbone"

    def measure(self, trial: Trial) -> Json:
        return _measure(trial.general, "backbone", trial.false_accept_bound, trial.trust_sidecar)

    def wrote(self, report: Json) -> bool:
        return report.get("expect") == "backbone"

    def overrides(self, report: Json) -> Json:
        bound = report["gate"].get("threshold") if isinstance(report.get("gate"), dict) else None
        loose = isinstance(bound, int | float) and bound > FALSE_ACCEPT_BOUND
        return {"false_accept_bound": bound} if loose else {}

    def describe(self, report: Json) -> str:
        few = "" if report["gate"]["n_ok"] else f"; needs {MIN_GENERAL_PROMPTS} different prompts"
        return (
            f"{report['errors']} of {report['n']} general prompts are diverted: upper bound "
            f"{report['error_upper95']:.4f}; limit {report['gate']['threshold']}{few}"
        )

    def advise(self, report: Json) -> str:
        return (
            "Read the misrouted prompts. If they belong to the skill's topic, take them out of the "
            "general sets (--exclude-general does so for built-in ones). If not, add prompts like "
            "them to --general, and gate on new prompts."
        )


class Recall(_Routing):
    name, title, command = "g3_recall", "G3 recall", "route-eval --expect ID"
    headline = "Own prompts recognised (G3)"

    def measure(self, trial: Trial) -> Json:
        bound, taught = trial.false_accept_bound, trial.train_rows
        report = _measure(trial.own, trial.skill, bound, trial.trust_sidecar, taught)
        if follow_ups := measure_follow_ups(trial):
            report["follow_ups"] = follow_ups
            report["gate"]["pass"] &= follow_ups["pass"]
        if contexts := measure_contexts(trial):
            report["contexts"] = contexts
            report["gate"]["pass"] &= contexts["pass"]
        return report

    def wrote(self, report: Json) -> bool:
        return report.get("expect", "backbone") != "backbone"

    def overrides(self, report: Json) -> Json:
        return {"min_recall": _least(report)} if _least(report) < MIN_RECALL else {}

    def flaw(self, report: Json, record: Json) -> str | None:
        count, copies = report.get("n"), report.get("duplicates", 0)
        few = (
            isinstance(count, int) and isinstance(copies, int) and count + copies < MIN_OWN_PROMPTS
        )
        # Copies include exact repeats, which the verdict's own count leaves out.
        few = few or (isinstance(report.get("gate"), dict) and report["gate"].get("n_ok") is False)
        too_few = f"was measured on fewer than {MIN_OWN_PROMPTS} prompts" if few else None
        return super().flaw(report, record) or too_few

    def describe(self, report: Json) -> str:
        low, high = report["in_scope_recall_interval"]
        parts = [
            f"{report['accepted']} of {report['n']} reach the skill: "
            f"{report['in_scope_recall']:.3f} ({low:.3f} to {high:.3f}); needs {_least(report)}"
        ]
        parts += [describe_follow_ups(report["follow_ups"])] if "follow_ups" in report else []
        parts += [describe_contexts(report["contexts"])] if "contexts" in report else []
        return "; ".join(parts)

    def advise(self, report: Json) -> str:
        declined = sum("label" in row for row in report["misrouted"])
        if 2 * declined > len(report["misrouted"]):
            return (
                "The skill declined most of those missed. Add examples, or lower --min-precision. "
                "If a fallback answers what it declines, lower --min-recall."
            )
        return (
            "Add examples worded like the missed prompts, and check that the general prompts hold "
            "none of the skill's own."
        )


def _least(report: Json) -> float:
    found = report["gate"].get("threshold") if isinstance(report.get("gate"), dict) else None
    return found if isinstance(found, float) else MIN_RECALL


def route_eval(
    lanes: Lanes,
    rows: Sequence[Row],
    expect: str,
    *,
    prompts_sha256: str | None = None,
    false_accept_bound: float = FALSE_ACCEPT_BOUND,
    router_only: bool = False,
    progress: Progress = silent,
) -> Json:
    """Route `rows`, which should all go to `expect`: `backbone` or a skill's id.

    The verdict is `gate.pass`. A prompt that repeats is listed each time and counted once,
    and so are near copies.
    `router_only` leaves out the `key_first` step, and is then no gate for such a table.
    """
    sample = Sample(lanes, rows, prompts_sha256, progress, key_first=not router_only)
    return _measure(sample, expect, false_accept_bound, check_reuse=True)


def _measure(
    sample: Sample, expect: str, bound: float, check_reuse: bool, taught: Sequence[Row] = ()
) -> Json:
    lanes, rows, router_only = sample.lanes, sample.rows, not sample.key_first
    file, policy = lanes.file, lanes.policy
    if not rows:
        raise InputError("the gate needs at least one prompt")
    checked = check_reuse and refuse_leaks(file, rows, sample.file_sha256)
    vacuous = policy.obstacle
    if expect != "backbone" and file.skill(expect)["id"] not in policy.candidates and not vacuous:
        status = file.skill(expect).get("status")
        vacuous = (
            f"skill {expect!r} cannot win while its status is {status}; pass --include-quarantine"
        )
    key_first = [] if router_only or lanes.lookup.mode == "off" else key_first_records(file)
    fitted_on = router_report(file).get("phi_backend")
    measured, prompt_set = fingerprint(file), set_digest(rows)
    asked = None if expect == "backbone" else origin_field(file.skill(expect), "min_recall")
    least = asked if isinstance(asked, float) else MIN_RECALL
    report = summarise(expect, rows, sample.decisions, vacuous, bound, taught, least) | {
        "key_first_step": bool(key_first),
        "key_first_records": key_first,
        "router_only": router_only,
        "model": str(file.path),
        "router_v2": bool(file.header.get("router")),
        "margin": (file.header.get("router") or {}).get("margin"),
        "phi_backend": jax.default_backend(),
        "phi_backend_fitted": None if fitted_on == jax.default_backend() else fitted_on,
        "include_quarantine": lanes.include_quarantine,
        "candidates": list(policy.candidates),
        "prompts": rows[0].file,
        "prompts_sha256": sample.file_sha256,
        "reuse_checked": checked,
        "fingerprint": measured,
        "prompt_set": prompt_set,
        "judged_candidates": judged_candidates(file.header, prompt_set, measured),
    }
    return report | {"near_threshold": _near_threshold(report, rows)}


def _new_families(rows: Sequence[Row], taught: Sequence[Row]) -> list[list[int]]:
    """The spellings of one prompt from each family that was not taught."""
    spellings, copies = defaultdict(list), {*copies_of(taught, rows)}
    for index, row in enumerate(rows):
        spellings[row.digest].append(index)
    new = distinct(row for row in rows if row not in copies)
    return [spellings[row.digest] for row in one_of_each_family(new)]


def _near_threshold(report: Json, rows: Sequence[Row]) -> list[Json]:
    """The prompts whose scores lie nearest the margin: the first to flip on another backend."""
    scored = [item for item in report["rows"] if item["score"] is not None]
    nearest = sorted(scored, key=lambda item: abs(item["score"] - report["margin"]))
    return [item | {"prompt": rows[item["index"]].prompt} for item in nearest[:_NEAR_THRESHOLD]]


def summarise(
    expect: str,
    rows: Sequence[Row],
    decisions: Sequence[Decision],
    vacuous: str | None = None,
    bound: float = FALSE_ACCEPT_BOUND,
    taught: Sequence[Row] = (),
    min_recall: float = MIN_RECALL,
) -> Json:
    """The counts and the verdict. `vacuous` says why no skill could have won; it fails the gate."""
    general = expect == "backbone"
    right = [decision.picked == (None if general else expect) for decision in decisions]
    # Near copies are not independent trials, and would make the bound look tighter than it is.
    groups = near_copies(rows) if general else _new_families(rows, taught)
    # Of a prompt's spellings, one that went wrong is the one that counts.
    counted = [min(indices, key=right.__getitem__) for indices in groups]

    def tally(indices: Sequence[int]) -> Json:
        n, accepted = len(indices), sum(right[index] for index in indices)
        errors = {"errors": n - accepted, "error_upper95": upper95(n - accepted, n)}
        return {"n": n, "accepted": accepted, "rate": accepted / n} | errors

    def tally_by(field: str) -> Json:
        groups = defaultdict(list)
        for index in counted:
            groups[getattr(rows[index], field)].append(index)
        return {name: tally(groups[name]) for name in sorted(groups)}

    total = tally(counted)
    n, rate, upper = total["n"], total.pop("rate"), total["error_upper95"]
    if general:
        enough = n >= MIN_GENERAL_PROMPTS
        gate = {
            "metric": "false_accept_upper95",
            "threshold": bound,
            "pass": enough and upper <= bound,
        }
        gate |= {"min_n": MIN_GENERAL_PROMPTS, "n_ok": enough}
    else:
        # Whether there are enough families is for the quality gate to say, once.
        enough = len(distinct(rows)) >= MIN_OWN_PROMPTS
        gate = {"metric": "in_scope_recall", "threshold": min_recall, "min_n": MIN_OWN_PROMPTS}
        gate |= {"n_ok": enough, "pass": enough and rate >= min_recall}
    gate |= {"vacuous": bool(vacuous), "reason": vacuous, "pass": gate["pass"] and not vacuous}
    listed = [
        decision.to_json()
        | {"index": index, "line": row.line, "lang": row.lang, "src": row.src}
        | {"ok": right[index], "decided_by": decision.decided_by}
        for index, (row, decision) in enumerate(zip(rows, decisions, strict=True))
    ]
    deciders = Counter(filter(None, (decisions[index].decided_by for index in counted)))
    taken = Counter(
        listed[i]["lookup_key"] for i in counted if listed[i]["decided_by"] == "key_first"
    )
    return total | {
        "status": "vacuous" if vacuous else "measured",
        "vacuous": bool(vacuous),
        "expect": expect,
        "duplicates": len(rows) - n,
        "accept_rate": rate,
        "error_rate": total["errors"] / n,
        "metric": "backbone_accept" if general else "in_scope_recall",
        "false_accept": total["errors"] / n if general else None,
        "false_accept_upper95": upper if general else None,
        "in_scope_recall": None if general else rate,
        "in_scope_recall_interval": None
        if general
        else [1 - upper, 1 - lower95(total["errors"], n)],
        "gate": gate,
        "route_counts": dict(Counter(decisions[index].picked or "backbone" for index in counted)),
        "decided_by_counts": dict(deciders),
        "key_first_accepts": deciders["key_first"],
        "key_first_keys": dict(taken.most_common()),
        "per_src": tally_by("src"),
        "per_lang": tally_by("lang"),
        "misrouted": [
            item | {"file": row.file, "prompt": row.prompt}
            for item, row in zip(listed, rows, strict=True)
            if not item["ok"]
        ],
        "rows": listed,
    }
