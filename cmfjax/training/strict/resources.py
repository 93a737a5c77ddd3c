"""The strict profile's verdict, with memory and work counted exactly in 64 bits, as in xlog."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from optax.tree_utils import tree_where

from cmfjax._numeric.pytrees import pytree
from cmfjax.training.canaries import Verdict, join, resource_finding
from cmfjax.training.metrics import Finding, Measured, Reason, first_reason
from cmfjax.training.strict import words
from cmfjax.training.thresholds import U64_MAX, Rule


@pytree
class Budget:
    """Words. The limits are in canary order."""

    work_range: jax.Array
    """The least and the most work at which the resource measurement is within its bounds."""
    memory: jax.Array
    memory_limits: jax.Array
    work_limits: jax.Array

    @classmethod
    def of(cls, rules: Sequence[Rule], memory: int) -> "Budget":
        limits = [rule.memory_limit for rule in rules], [rule.work_limit for rule in rules]
        counts = _work_range(rules[4], memory), memory, *limits
        return cls(*(jnp.asarray(words.to_words(count)) for count in counts))


def _first_tally(holds: Callable[[int], bool]) -> int:
    low, high = 0, U64_MAX + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low


def _work_range(rule: Rule, memory: int) -> tuple[int, int]:
    def measure(work: int) -> float:
        return max(float(memory) / float(rule.memory_limit), float(work) / float(rule.work_limit))

    least = _first_tally(lambda work: measure(work) >= rule.lower)
    most = _first_tally(lambda work: measure(work) > rule.upper) - 1
    return (least, most) if least <= most else (1, 0)


def judge_exactly(
    measured: Sequence[Measured],
    budget: Budget,
    work: jax.Array,
    overflowed: jax.Array | bool,
    blocked: jax.Array | int,
) -> Verdict:
    """`work` is the tally before the canaries, and `blocked` a reason why none of them may run."""
    skipped = replace(Finding.empty(), reason=jnp.int32(blocked))

    def unless_blocked(finding: Finding) -> Finding:
        return tree_where(jnp.asarray(blocked) == Reason.NONE, finding, skipped)

    four = [
        unless_blocked(replace(found, work=words.multiply(n, cost))) for found, n, cost in measured
    ]
    for part in (words.widen(5), *(finding.work for finding in four)):
        work, carried = words.add(work, part)
        work, overflowed = jnp.where(carried, ~jnp.uint32(0), work), carried | overflowed
    share = jnp.maximum(
        words.to_float(budget.memory) / words.to_float(budget.memory_limits[4]),
        words.to_float(work) / words.to_float(budget.work_limits[4]),
    )
    least, most = budget.work_range
    fifth = resource_finding(share, words.less(work, least) | words.less(most, work))
    over_work = first_reason(
        (overflowed, Reason.WORK_OVERFLOW),
        (words.less(budget.work_limits, work), Reason.WORK_LIMIT_EXCEEDED),
    )
    over_memory = words.less(budget.memory_limits, budget.memory)
    return join([*four, unless_blocked(fifth)], over_memory, over_work, budget.memory, work)
