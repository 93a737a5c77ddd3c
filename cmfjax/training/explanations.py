"""A verdict in words."""

from collections.abc import Callable, Mapping, Sequence

import jax

from cmfjax.training.canaries import Canary, Verdict
from cmfjax.training.measurements import Measurement
from cmfjax.training.metrics import Availability, Reason
from cmfjax.training.thresholds import Rule

_MEASURED = {
    Canary.SYMBOLIC_UTILITY: "the share of probes answered changed by {:.3f}",
    Canary.RETAINED_BEHAVIOR: "retention of the anchors' tokens changed by {:.3f}",
    Canary.LOGIT_DRIFT: "log-probabilities drifted by {:.3g} nats",
    Canary.RESOURCE_LIMITS: "the update uses {:.3g} of its memory or work limit",
}


def _count(halves: jax.Array) -> int:
    return int(halves[0]) + (int(halves[1]) << 32)


def explain_measurement(verdict: Verdict, measurements: Mapping[str, Measurement]) -> str | None:
    """The first of the user's own measurements that gave the verdict's reason, if one did."""
    for name, finding in verdict.measurements.items():
        if verdict.canary != Canary.NONE or not finding.reason or finding.reason != verdict.reason:
            continue
        if finding.reason == Reason.NON_FINITE_MEASUREMENT:
            return f"the measurement {name!r} was NaN or infinite"
        value, own = float(finding.measurement), measurements[name]
        bound = own.lower if value < own.lower else own.upper
        return f"the measurement {name!r} was {value:.4g}, and the bound is {float(bound):g}"
    return None


def explain(
    verdict: Verdict,
    rules: Sequence[Rule],
    place: Callable[[Canary, int], str],
    decode: Callable[[int], str] | None = None,
) -> str:
    """Why an update was refused. `place` names a canary's position, and `decode` a token."""
    verdict = jax.device_get(verdict)
    reason, canary = Reason(int(verdict.reason)), Canary(int(verdict.canary))
    if reason == Reason.NONE:
        return "no update was refused"
    if canary == Canary.NONE and reason == Reason.OUTSIDE_BOUNDS:
        return "the gradient's norm was further above its recent peak than the spike bound allows"
    if canary == Canary.NONE:
        return "the loss, the parameters or the optimiser state held NaN or infinity"
    finding, rule = jax.tree.map(lambda x: x[canary - 1], verdict.findings), rules[canary - 1]
    where = place(canary, int(finding.position)) if finding.position >= 0 else ""

    def token(index: int) -> str:
        return f"token {index}" if decode is None else f"{decode(int(index))!r} (token {index})"

    def loss() -> str:
        return f"{where} lost {token(finding.expected)} and now gives {token(finding.found)}"

    match reason:
        case Reason.NON_FINITE_MEASUREMENT:
            return f"the logits at {where} held NaN or infinity"
        case Reason.OUTSIDE_BOUNDS:
            measured = float(finding.measurement)
            bound = min(float(rule.lower), float(rule.upper), key=lambda edge: abs(edge - measured))
            text = f"{_MEASURED[canary].format(measured)}, and the bound is {bound:g}"
            if not where:
                return text
            drifted = canary == Canary.LOGIT_DRIFT
            return f"{text}; the largest drift is at {where}" if drifted else f"{text}; {loss()}"
        case Reason.MEMORY_LIMIT_EXCEEDED:
            used = _count(verdict.memory)
            return f"the update holds {used} bytes, and the limit is {rule.memory_limit}"
        case Reason.WORK_LIMIT_EXCEEDED:
            used = _count(verdict.work)
            return f"the update takes {used} units of work, and the limit is {rule.work_limit}"
        case Reason.INCOMPLETE_OPERANDS if finding.availability == Availability.NOT_EXECUTED:
            return "no canary could run: the selection failed, or the model's work is missing"
        case Reason.INCOMPLETE_OPERANDS if where:
            return f"{where} has no usable label, or its logits held NaN or infinity"
        case Reason.INCOMPLETE_OPERANDS:
            return f"the {canary.name.lower().replace('_', ' ')} canary has no position to measure"
        case Reason.PROTECTED_RETENTION_LOST:
            return f"a protected label changed: {loss()}"
        case Reason.GOAL_WITNESS_INVALID if finding.availability == Availability.OBTAINED:
            return f"a goal changed: {loss()}"
        case Reason.GOAL_WITNESS_INVALID:
            return (
                "the probes or goals cannot be judged: the task has no goal witness, an answer is "
                "beyond the vocabulary, or their logits held NaN or infinity"
            )
        case Reason.WORK_OVERFLOW:
            return "the work tally overflowed, or the model did more work than it declared"
    return "the gradients were not computed from the current generation of the model"
