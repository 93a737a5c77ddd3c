import copy

import pytest

from cmfjax.replay import Completed, Env, Executor, Plan, PlanError, State, step
from cmfjax.replay import messages as m
from cmfjax.replay.plans.conditions import parse_condition
from cmfjax.replay.plans.plan import MAX_NODES
from tests.replay.generate import chain


def test_step_changes_no_argument_and_ignores_the_order_of_results():
    edges = [{"src": "a", "dst": "b"}, {"src": "a", "dst": "c"}]
    plan = Plan.from_json({"nodes": ["a", "b", "c"], "edges": edges, "reducers": {"k": "append"}})
    env = Env(plan, tuple(Executor("host", node) for node in plan.nodes))
    state, [first] = step(env, State.initial("r", plan), [m.Start({"k": []})])
    state, [_, *wave] = step(env, state, [m.EffectResolved(first.key, Completed(None))])
    before = copy.deepcopy(state)
    events = [m.EffectResolved(effect.key, Completed({"k": effect.key.node})) for effect in wave]
    forward, backward = step(env, state, events), step(env, state, events[::-1])
    assert forward == backward
    assert (forward[0].status, forward[0].context) == ("completed", {"k": ["b", "c"]})
    assert state == before


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("n == 1", True),
        ("n == 1.0", False),
        ("n == true", False),
        ("gone == null", False),
        ("gone != null", True),
        ("a.b exists", True),
        ("a.b", False),
        ("! a.b", True),
        ("n.b exists", False),
    ],
)
def test_conditions_are_strict(text, holds):
    assert parse_condition(text).holds({"n": 1, "a": {"b": None}}) is holds


def edge(**fields):
    return {"nodes": ["a", "b"], "edges": [{"src": "a", "dst": "b"} | fields]}


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ([], "a JSON object"),
        ({"nodes": ["a", 3]}, "nodes[1]"),
        ({"nodes": ["a"], "edges": {}}, "edges must be an array"),
        ({"nodes": ["a"], "edges": ["a"]}, "edges[0]"),
        (edge(dst="c"), "edges[0] (a -> c): 'c'"),
        (edge(max_cycles=True), "edges[0] (a -> b): max_cycles"),
        (edge(cond="x > 1"), "RUN-E005: edges[0] (a -> b)"),
        (edge(src="b"), "RUN-E003: no path leads from the entry to [b]"),
        ({"nodes": ["a"], "edges": [{"src": "a", "dst": "a"}]}, "RUN-E002: the cycle through [a]"),
        ({"nodes": ["a"], "retries": {"a": 1.0}}, "retries of 'a'"),
        ({"nodes": ["a"], "reducers": {"k": []}}, "reducers of 'k'"),
        ({"nodes": [*map(str, range(MAX_NODES + 1))]}, "the limit is 4096"),
    ],
)
def test_a_malformed_plan_names_the_place(body, place):
    with pytest.raises(PlanError) as refused:
        Plan.from_json(body)
    assert place in str(refused.value)


def test_the_longest_plan_needs_no_recursion():
    assert not chain(*map(str, range(MAX_NODES))).back_edges
