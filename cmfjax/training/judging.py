"""One check: the five canaries on the anchors, then the user's own measurements."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cmfjax.training import metrics
from cmfjax.training.anchors import AnyAnchors, whole
from cmfjax.training.bounds import Bounds, rules_of
from cmfjax.training.canaries import Verdict, judge
from cmfjax.training.candidate import tree_bytes
from cmfjax.training.measurements import Measurement, measure
from cmfjax.training.metrics import Finding, Measured, Reason, first_reason
from cmfjax.training.state import GuardState
from cmfjax.training.thresholds import tabulate


def judge_anchors(anchors: AnyAnchors, bounds: Bounds, state: GuardState, features: Any) -> Verdict:
    old, new = state.accepted.variables, state.current.variables
    sight = anchors.look(old, state.accepted_features, new, features)
    since_start = replace(sight, baseline=state.start_predicted)
    labels, probes, goals, protected = jax.tree.map(
        lambda marks: whole(marks).ravel(),
        (anchors.labels, anchors.probes, anchors.goals, anchors.protected),
    )
    labels, probes, goals = jax.tree.map(jnp.int32, (labels, probes, goals))
    protected = jnp.zeros(labels.shape, bool) if protected is None else protected
    watched = (jnp.stack(jax.tree.leaves([labels, probes, goals])) >= 0).any(0)
    limits = tabulate(rules_of(bounds), len(labels))
    utility = goal = Measured(Finding.empty(), jnp.int32(0), 0)
    if probes is not None:
        utility = metrics.symbolic_utility(since_start, probes, limits.utility)
    if goals is not None:
        goal = metrics.goal_chain(since_start, goals)
    retention = metrics.retained_behavior(since_start, labels, protected, limits.retention)
    drift = metrics.logit_drift(sight, watched, limits.drift)
    memory = tree_bytes((state, anchors))
    return judge([utility, retention, drift, goal], memory, rules_of(bounds)[-1])


def judge_measurements(
    measurements: Mapping[str, Measurement], state: GuardState, verdict: Verdict
) -> tuple[Verdict, dict[str, Any]]:
    """`verdict` with their findings, and the baselines to keep if the state is accepted."""
    findings, baselines = {}, {}
    for name, own in sorted(measurements.items()):
        findings[name], baselines[name] = measure(
            name, own, state.baselines[name], state.current.variables
        )
    reasons = [verdict.reason, *(finding.reason for finding in findings.values())]
    reason = first_reason(*((reason != Reason.NONE.value, reason) for reason in reasons))
    return replace(verdict, reason=reason, measurements=findings), baselines
