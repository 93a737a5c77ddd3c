"""The scheduler on arrays: one run under one plan, mapped over both.

A set of nodes or of edges is the bits of one uint32. The context is never built: where the last
write wins, a condition's truth is decided by the last result that wrote its key, so each result
carries the conditions that it touches and their new values. Retries are counted, not stepped.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

OUTCOMES = (
    "open",
    "completed",
    "stalled",
    "failed",
    "canceled",
    "budget_exhausted",
    "out_of_support",
)
OPEN, COMPLETED, STALLED, FAILED, CANCELED, EXHAUSTED, UNSUPPORTED = range(len(OUTCOMES))
MISSING, SUCCEEDS, FAILS = range(3)
WIDTH = 32
NEVER = 2**31 - 1


class PlanArrays(NamedTuple):
    """Edges are sorted by source, the order in which the scheduler visits them."""

    column: Array  # [N] each node's row in a run's tables
    retries: Array  # [N]
    terminals: Array  # a set of nodes
    src: Array  # [E] a set of one node; empty for padding
    dst: Array  # [E] likewise
    dst_in: Array  # [E] the destination's in-edges
    dst_out: Array  # [E] and its out-edges
    bound: Array  # [E]
    condition: Array  # [E] a bit of the truth words; bit 0 is always true
    back: Array  # a set of edges


class RunArrays(NamedTuple):
    """Tables are indexed by column, and by the attempts made before this dispatch."""

    ending: Array  # [K, A] 4 * (retryable failures in a row) + what comes after them
    spend: Array  # [K, A, 3] of the success that ends those failures
    touched: Array  # [K, A, W] the conditions whose key that success writes
    values: Array  # [K, A, W] which of them then hold
    truth: Array  # [W] on the run's input
    cancel_at: Array
    max_supersteps: Array
    max_tokens: Array
    max_usd: Array


class Scores(NamedTuple):
    outcome: Array
    supersteps: Array
    effects: Array
    spend: Array


class _Graph(NamedTuple):
    waiting: Array
    ready: Array
    done: Array
    dead: Array
    reentered: Array
    fired_in: Array  # sets of edges from here on
    dead_in: Array
    from_settled: Array


class _Carry(NamedTuple):
    scores: Scores
    graph: _Graph
    attempts: Array
    times_fired: Array
    truth: Array


def _bits(count: int) -> Array:
    return jnp.uint32(1) << jnp.arange(count, dtype=jnp.uint32)


def _pack(flags: Array) -> Array:
    return _when(flags, _bits(len(flags))).sum(dtype=jnp.uint32)


def _when(flag: Array, members: Array) -> Array:
    return jnp.where(flag, members, jnp.uint32(0))


def _recheck(plan: PlanArrays, graph: _Graph, edge: Array, written: Array) -> _Graph:
    node, inward = plan.dst[edge], plan.dst_in[edge]
    optional = _when(graph.reentered & node == 0, plan.back)
    pending = inward & ~(graph.fired_in | graph.dead_in | optional)
    decided = _when(written & (pending == 0), graph.waiting & node)
    dead = _when(graph.fired_in & inward == 0, decided)
    return graph._replace(
        waiting=graph.waiting & ~decided,
        ready=graph.ready | (decided & ~dead),
        dead=graph.dead | dead,
        from_settled=graph.from_settled | _when(dead != 0, plan.dst_out[edge]),
    )


def _follow_edges(plan: PlanArrays, graph: _Graph, taken: Array, fired: Array) -> _Graph:
    bits = _bits(len(plan.src))

    def deliver(edge: Array, graph: _Graph) -> _Graph:
        bit, node, inward = bits[edge], plan.dst[edge], plan.dst_in[edge]
        fires, settled = fired & bit != 0, (graph.done | graph.dead) & node != 0
        again, written = fires & settled, fires | ((taken & bit != 0) & ~settled)
        woken, mark = _when(again, node), _when(written, bit)
        from_settled = graph.from_settled & ~_when(again, plan.dst_out[edge])
        cleared = _when(again, inward)
        graph = _Graph(
            waiting=graph.waiting | woken,
            ready=graph.ready,
            done=graph.done & ~woken,
            dead=graph.dead & ~woken,
            reentered=graph.reentered | woken,
            fired_in=(graph.fired_in & ~cleared & ~mark) | (mark & fired),
            dead_in=((graph.dead_in & ~cleared | cleared & from_settled) & ~mark) | (mark & ~fired),
            from_settled=from_settled,
        )
        return _recheck(plan, graph, edge, written)

    def doomed(graph: _Graph, edge: Array | slice) -> Array:
        pending = (graph.fired_in | graph.dead_in) & bits[edge] == 0
        return pending & (graph.dead & plan.src[edge] != 0) & (graph.waiting & plan.dst[edge] != 0)

    def spread(edge: Array, graph: _Graph) -> _Graph:
        dies = doomed(graph, edge)
        marked = graph._replace(dead_in=graph.dead_in | _when(dies, bits[edge]))
        return _recheck(plan, marked, edge, dies)

    return lax.while_loop(
        lambda graph: doomed(graph, slice(None)).any(),
        lambda graph: lax.fori_loop(0, len(bits), spread, graph),
        lax.fori_loop(0, len(bits), deliver, graph),
    )


def _ending(plan: PlanArrays, run: RunArrays, graph: _Graph, scores: Scores) -> Array:
    over_budget = (
        (scores.supersteps >= run.max_supersteps)
        | (scores.spend[0] + scores.spend[1] >= run.max_tokens)
        | (scores.spend[2] >= run.max_usd)
    )
    at_rest = jnp.where(graph.done & plan.terminals != 0, COMPLETED, STALLED)
    return jnp.where(graph.ready == 0, at_rest, jnp.where(over_budget, EXHAUSTED, OPEN))


def _superstep(plan: PlanArrays, run: RunArrays, carry: _Carry) -> _Carry:
    scores, graph, attempts, times_fired, truth = carry
    count = len(plan.column)
    nodes, active = jnp.arange(count, dtype=jnp.int32), graph.ready & _bits(count) != 0
    canceled = scores.supersteps + 1 >= run.cancel_at

    ending = run.ending[plan.column, attempts]
    failures, allowed = ending >> 2, jnp.where(canceled, 0, plan.retries)
    after = jnp.where(failures <= allowed, ending & 3, FAILS)
    tries = jnp.where(active, jnp.minimum(failures, allowed) + 1, 0)
    # Effects are asked for wave by wave and node by node, up to the first without a result.
    gap = jnp.where(active & (after == MISSING), failures * WIDTH + nodes, NEVER).min()
    answered = jnp.minimum(tries, gap // WIDTH + (nodes < gap % WIDTH))
    succeeded = active & (after == SUCCEEDS) & (answered == tries)
    spend = jnp.where(succeeded[:, None], run.spend[plan.column, attempts], 0)
    scores = Scores(
        scores.outcome,
        scores.supersteps + 1,
        scores.effects + answered.sum(dtype=jnp.int32),
        scores.spend + spend.sum(0, dtype=jnp.int32),
    )

    touched = _when(succeeded[:, None], run.touched[plan.column, attempts])
    values = run.values[plan.column, attempts] & touched
    for node in range(count):
        truth = truth & ~touched[node] | values[node]
    holds = truth[plan.condition // WIDTH] >> (plan.condition % WIDTH).astype(jnp.uint32) & 1 != 0
    taken = graph.ready & plan.src != 0
    fired = taken & holds & (times_fired < plan.bound)
    graph = graph._replace(
        ready=jnp.uint32(0),
        done=graph.done | graph.ready,
        from_settled=graph.from_settled | _pack(taken),
    )
    graph = _follow_edges(plan, graph, _pack(taken), _pack(fired))

    outcome = jnp.where((active & ~succeeded).any(), FAILED, _ending(plan, run, graph, scores))
    outcome = jnp.where(gap != NEVER, UNSUPPORTED, jnp.where(canceled, CANCELED, outcome))
    scores = scores._replace(outcome=outcome.astype(jnp.int32))
    return _Carry(scores, graph, attempts + tries, times_fired + fired, truth)


def _score(plan: PlanArrays, run: RunArrays) -> Scores:
    chex.assert_rank([plan.column, plan.src, run.ending, run.touched], [1, 1, 2, 3])
    none, entry, zero = jnp.uint32(0), jnp.uint32(1), jnp.int32(0)
    graph = _Graph(~entry, entry, none, none, none, none, none, none)
    scores = Scores(zero, zero, zero, jnp.zeros(3, jnp.int32))
    outcome = jnp.where(run.cancel_at == 0, CANCELED, _ending(plan, run, graph, scores))
    scores = scores._replace(outcome=outcome.astype(jnp.int32))
    start = _Carry(
        scores, graph, jnp.zeros_like(plan.column), jnp.zeros_like(plan.bound), run.truth
    )
    return lax.while_loop(
        lambda carry: carry.scores.outcome == OPEN,
        lambda carry: _superstep(plan, run, carry),
        start,
    ).scores


@jax.jit
def score_all(plans: PlanArrays, runs: RunArrays) -> Scores:
    """Both arguments are stacked along a first axis; the scores are `[plans, runs]`."""
    return jax.vmap(jax.vmap(_score, (None, 0)), (0, None))(plans, runs)
