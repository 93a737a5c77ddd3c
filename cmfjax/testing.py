"""Assertions for your own tests, in the style of chex. Each raises an `AssertionError`."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cmfjax import trace
from cmfjax._io.files import Json, StrPath
from cmfjax.data.conversations import Request, last_text
from cmfjax.errors import InputError
from cmfjax.gates.checks.genome import genome_verify
from cmfjax.gates.checks.identity import check_identity
from cmfjax.replay import loop
from cmfjax.routing import Lanes
from cmfjax.trace.compare import describe_place

__all__ = [
    "assert_backbone_unchanged",
    "assert_deterministic",
    "assert_routes_to",
    "assert_traces_agree",
]

_LISTED = 5


def assert_backbone_unchanged(
    before: StrPath, after: StrPath, prompts: Sequence[Request] = (), *, tokens: int = 4
) -> None:
    """`after` holds every byte of `before`, and gives the same logits for `prompts`, bit for bit.

    The logits cover `tokens` generated tokens. A prompt that a skill takes is a failure.
    """
    __tracebackhide__ = True
    prompts = _listed(prompts)
    same_bytes = genome_verify(before, after)
    if not same_bytes["pass"]:
        at = same_bytes["prefix_first_diff"]
        where = "their directories differ" if at is None else f"they first differ at byte {at}"
        raise AssertionError(f"{after} does not hold {before} unchanged: {where}")
    if not prompts:
        return
    candidate = Lanes(after)
    assert_routes_to(candidate, prompts, "backbone")
    decisions = candidate.decide(prompts, "backbone")
    report = check_identity(Lanes(before), candidate, prompts, decisions, tokens)
    if changed := report["differing_indices"]:
        found = report["first_divergence"]
        raise AssertionError(
            f"the logits of {len(changed)} of {len(prompts)} prompts differ; the first is "
            f"{last_text(prompts[changed[0]])!r}"
            + (f", which diverges at {describe_place(found)}" if found else "")
        )


def assert_routes_to(model: StrPath | Lanes, prompts: Sequence[Request], target: str) -> None:
    """The router sends every one of `prompts` to `target`, a skill's id or `backbone`."""
    __tracebackhide__ = True
    lanes = model if isinstance(model, Lanes) else Lanes(model)
    if not (prompts := _listed(prompts)):
        raise InputError("give at least one prompt, or nothing is checked")
    if target != "backbone":
        lanes.file.skill(target)
    strays = [
        f"\n  {last_text(prompt)!r} went to {decision.target}: {decision.reason}"
        for prompt, decision in zip(prompts, lanes.decide(prompts), strict=True)
        if decision.target != target
    ]
    if strays:
        rest = f"\n  and {len(strays) - _LISTED} more" if len(strays) > _LISTED else ""
        count = f"{len(strays)} of {len(prompts)} prompts did not go to {target}:"
        raise AssertionError(count + "".join(strays[:_LISTED]) + rest)


def assert_deterministic(step: Callable[..., Any], *args: Any, runs: int = 3) -> None:
    """`step(*args)` returns the same bits every time. It gets copies, so it may donate them."""
    __tracebackhide__ = True
    if runs < 2:
        raise InputError(f"comparing runs needs at least 2, not {runs}")
    first = loop.digest(step(*loop.copy_arrays(args)))
    for run in range(2, runs + 1):
        again = loop.digest(step(*loop.copy_arrays(args)))
        if again.leaves != first.leaves:
            odd = sorted({*first.leaves} ^ {*again.leaves})
        else:
            differs = np.not_equal(*jax.device_get((first.words, again.words))).any(1)
            odd = [first.leaves[index] for index in np.flatnonzero(differs)]
        if odd:
            raise AssertionError(
                f"run {run} differs from run 1 in {len(odd)} of {len(first.leaves)} leaves: "
                + ", ".join(odd[:_LISTED])
            )


def assert_traces_agree(
    a: StrPath | trace.Capture,
    b: StrPath | trace.Capture,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    stages: str | None = None,
) -> None:
    """Two captures or saved traces agree at every stage, by the rules of `trace.diff`."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as folder:

        def stored(side: StrPath | trace.Capture, name: str) -> StrPath:
            if not isinstance(side, trace.Capture):
                return side
            trace.save(side, Path(folder, name))
            return Path(folder, name)

        report = trace.diff(stored(a, "a"), stored(b, "b"), atol=atol, rtol=rtol, stages=stages)
    if first := report["first_divergence"]:
        unequal = sum(row["status"] != "equal" for row in report["stages"])
        count = f"{unequal} of {len(report['stages'])} stages differ"
        raise AssertionError("\n".join([f"{count}; the first is {_how(first)}", *report["notes"]]))


def _how(row: Json) -> str:
    text = f"{describe_place(row)} ({row['status'].replace('_', ' ')})"
    if "shape_a" in row:
        return f"{text}: {row['shape_a']} and {row['shape_b']}"
    if not (worst := row.get("worst")):
        return text
    return (
        f"{text}: {row['differing']} of {row['count_a']} values, the worst at "
        f"{worst.get('position', worst['index'])}, {worst['a']:.7g} and {worst['b']:.7g}"
    )


def _listed(prompts: Sequence[Request]) -> Sequence[Request]:
    return [prompts] if isinstance(prompts, str) else prompts
