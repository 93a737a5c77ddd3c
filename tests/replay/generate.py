"""Seeded random plans, and runs of them."""

import itertools
from contextlib import suppress

from cmfjax.errors import InputError
from cmfjax.replay import Ask, Budgets, Completed, Plan, PlanError, Runner, load

CONDITIONS = [None] * 6 + ["x", "!x", "y == 1", "y != 1.0", "z.k exists", "n0", "total == 2"]
VALUES = [True, False, 1, 1.0, 0, "", "a", None, [], {"k": None}]


def random_edge(rng, src, dst):
    edge = {"src": src, "dst": dst, "cond": rng.choice(CONDITIONS)}
    if int(dst[1:]) <= int(src[1:]) or rng.random() < 0.1:
        edge["max_cycles"] = rng.randrange(4)
    return {key: value for key, value in edge.items() if value is not None}


def random_plan(rng, size):
    nodes = [f"n{i}" for i in range(size)]
    edges = [random_edge(rng, rng.choice(nodes[:i]), nodes[i]) for i in range(1, size)]
    edges += [random_edge(rng, *rng.choices(nodes, k=2)) for _ in range(rng.randrange(size))]
    rng.shuffle(edges)
    return {
        "nodes": nodes,
        "edges": edges,
        "retries": {node: rng.randint(1, 2) for node in nodes if rng.random() < 0.7},
        "reducers": rng.choice([{}, {"seen": "append"}, {"seen": "append"}, {"total": "sum"}]),
    }


def mutate(rng, body):
    """A valid plan one or two edits away."""
    while True:
        nodes, edges, retries = list(body["nodes"]), list(body["edges"]), dict(body["retries"])
        for edit in rng.choices(range(6), k=rng.randint(1, 2)):
            at = rng.randrange(len(edges)) if edges else None
            if edit == 0 or at is None:
                edges.append(random_edge(rng, *rng.choices(nodes, k=2)))
            elif edit == 1:
                del edges[at]
            elif edit == 2:
                edges[at] = random_edge(rng, edges[at]["src"], edges[at]["dst"])
            elif edit == 3:
                retries[rng.choice(nodes)] = rng.randrange(4)
            elif edit == 4:
                rng.shuffle(edges)
            else:
                nodes[1:] = rng.sample(nodes[1:], len(nodes) - 1)
        candidate = body | {"nodes": nodes, "edges": edges, "retries": retries}
        try:
            Plan.from_json(candidate)
        except PlanError:
            continue
        return candidate


def random_result(rng, targets=()):
    if rng.random() < 0.1:
        return rng.choice([None, 1, "text", [1]])
    result = {key: rng.choice(VALUES) for key in "xyz" if rng.random() < 0.5}
    result |= {"seen": rng.randrange(9), "total": rng.choice([0.5, 1, 1.5])}
    if targets and rng.random() < 0.2:
        result["$send"] = [{"node": rng.choice(targets)} for _ in range(rng.randrange(3))]
    return result


class Crash(BaseException):
    pass


def random_recording(path, rng, body, count, unusual=False, name="run"):
    """Runs with failures, spend, budgets and cancels. `unusual` adds fan-out, asks and crashes."""
    run_id = None

    def tool(context):
        if rng.random() < 0.02:
            runner.cancel(run_id)
        if unusual and rng.random() < 0.05:
            raise Crash
        if rng.random() < 0.2:
            raise RuntimeError("flaky")
        result = random_result(rng, body["nodes"] if unusual else ())
        return Completed(result, 0, *rng.choices(range(9), k=3))

    tools = {node: Ask() if unusual and rng.random() < 0.25 else tool for node in body["nodes"]}
    runner = Runner(path, tools, clock=itertools.count(0, 100).__next__)
    for number in range(count):
        run_id, value = f"{name}{number}", random_result(rng)
        limits = {"max_supersteps": 4, "max_wall_ms": 1500, "max_tokens": 40, "max_usd_micros": 20}
        chosen = {name: rng.randrange(most) for name, most in limits.items() if rng.random() < 0.08}
        options = {"budgets": Budgets(**{"max_supersteps": 12} | chosen), "ask_ttl_sec": 2}
        while True:
            try:
                state = runner.run(Plan.from_json(body), run_id, value, **options)
            except Crash:
                continue
            if not state.asks or rng.random() < 0.05:
                break
            ask = rng.choice(state.asks)
            if rng.random() < 0.7:
                with suppress(InputError):  # it may have expired
                    runner.respond(ask, random_result(rng), refuse=rng.random() < 0.1)
            if rng.random() < 0.1:
                runner.cancel(run_id)
    return load(path)


def chain(*nodes, **settings):
    edges = [{"src": src, "dst": dst} for src, dst in itertools.pairwise(nodes)]
    return Plan.from_json({"nodes": list(nodes), "edges": edges} | settings)
