"""The sweep and verify beside areev's shadow and verify, on runs that areev itself recorded.

areev takes about half a second to record a run, so it records and shadows a sample. The sweep
gets that sample repeated to the full number of runs; it does the same work for a repeated run.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from pathlib import Path

import areev

from cmfjax._io.files import write_json
from cmfjax.replay import Budgets, Plan, Recording, Runner, load, verify
from cmfjax.replay.journals.areev_store import import_runs
from cmfjax.replay.sweep import OUTCOMES, sweep
from tools.support.timing import best_seconds, describe_machine

NODES = [f"n{i}" for i in range(10)]
LINKS = [(0, 1), (1, 2), (1, 3), (2, 4), (3, 4), (4, 5), (5, 6), (5, 7), (6, 8), (7, 8), (8, 9)]
CONDITIONS = {(5, 6): "left", (5, 7): "!left"}
TOOL = 'cat >/dev/null; echo "{\\"$AREEV_TOOL_NAME\\": true}"'


def make_plan(bindings, rng=None):
    edges = [{"src": NODES[a], "dst": NODES[b], "cond": CONDITIONS.get((a, b))} for a, b in LINKS]
    if rng:
        rng.choice(edges)["cond"] = rng.choice(["n0", "n1 exists", "size != 3", "size != 5"])
    edges = [{key: value for key, value in edge.items() if value} for edge in edges]
    retries = {rng.choice(NODES): rng.randint(1, 3)} if rng else {}
    return {"nodes": NODES, "edges": edges, "bindings": bindings, "retries": retries}


def record_with_areev(path, count, rng):
    db = areev.Areev(str(path), ns="bench", telemetry="off")
    tools = {n: {"tool_name": n, "kind": "definition", "tool_description": n} for n in NODES}
    bindings = {name: db.add("tool", json.dumps(tool)) for name, tool in tools.items()}
    address = db.add("workflow", json.dumps(make_plan(bindings)))
    for number in range(count):
        value = {"left": rng.random() < 0.5, "size": rng.randrange(10)}
        db.run_start(address, f"r{number}", json.dumps(value), tool_cmd=TOOL)
    return bindings


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def verify_all(recording):
    if not all(verify(run).verified for run in recording.runs):
        raise SystemExit("a run did not verify")


def growth(folder, laps):
    """Seconds to load and verify a loop of `laps` supersteps, and one ten times as long."""
    work = {}
    for length in (laps, 10 * laps):
        edges = [{"src": "a", "dst": "a", "max_cycles": length - 1}]
        plan, path = Plan.from_json({"nodes": ["a"], "edges": edges}), folder / f"{length}.db"
        Runner(path, {"a": lambda _: 1}).run(plan, "r", budgets=Budgets(max_supersteps=length))
        work[length] = lambda path=path: verify_all(load(path))
    return best_seconds(work, 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--candidates", type=int, default=64)
    parser.add_argument("--sample", type=int, default=20, help="runs that areev records")
    args, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bindings = record_with_areev(folder / "areev.db", args.sample, rng)
        body = import_runs(folder / "areev.db", limit=args.sample)
        write_json(folder / "sample.json", body)
        repeated = list(itertools.islice(itertools.cycle(body["runs"]), args.runs))
        (folder / "all.json").write_text(json.dumps(body | {"runs": repeated}))
        del repeated
        drafts = [make_plan(bindings, rng) for _ in range(args.candidates)]
        plans = {str(number): Plan.from_json(draft) for number, draft in enumerate(drafts)}
        ids = [run["run_id"] for run in body["runs"]]
        db = areev.Areev(str(folder / "areev.db"), ns="bench", telemetry="off")

        # Verify goes first, so that the garbage collector is not walking all the runs too.
        sample = Recording.from_json(body)
        best = best_seconds(
            {
                "areev verify": lambda: [*map(db.run_verify, ids)],
                "verify": lambda: verify_all(load(folder / "sample.json")),
                "verify loaded": lambda: verify_all(sample),
            },
            25,
        )
        (short, short_time), (long, long_time) = growth(folder, 100).items()

        def areev_shadow():
            return [db.run_shadow(ids, plan_body=json.dumps(draft)) for draft in drafts]

        recording, loading = timed(lambda: load(folder / "all.json"))
        swept, first = timed(lambda: sweep(recording, plans))
        theirs = [[r["candidate_outcome"] for r in json.loads(s)["runs"]] for s in areev_shadow()]
        if theirs != [[OUTCOMES[code] for code in row[: len(ids)]] for row in swept.outcome]:
            raise SystemExit("the sweep and areev disagree")
        best |= best_seconds(
            {"areev": areev_shadow, "sweep": lambda: sweep(recording, plans).ranking()}, 3
        )

    peer_rate = len(ids) * len(drafts) / best["areev"]
    rate = args.runs * len(drafts) / best["sweep"]
    print(f"{describe_machine()}, areev {areev.__version__}\n")
    print("| Measure | cmfjax | areev | Ratio |\n| --- | --- | --- | --- |")
    print(
        f"| Pairs a second: {args.runs:,} runs by {len(drafts)} plans of 10 nodes, encoding "
        f"included (areev: {len(ids)} runs) | {rate:,.0f} | {peer_rate:,.0f} "
        f"| {rate / peer_rate:.0f}x |"
    )
    print(f"| Loading those runs, once | {loading:.2f} s | in its rate | |")
    print(f"| Compiling, once | {first - best['sweep']:.2f} s | | |")
    for label, key in (("from its file", "verify"), ("already loaded", "verify loaded")):
        ours, peer = (1000 * best[name] / len(ids) for name in (key, "areev verify"))
        print(f"| Verify a run, {label} | {ours:.2f} ms | {peer:.2f} ms | {peer / ours:.1f}x |")
    print(
        f"| Verify {short} and {long:,} supersteps | {1000 * short_time:.1f} and "
        f"{1000 * long_time:.1f} ms, {long_time / short_time:.1f} times as long | | |"
    )


if __name__ == "__main__":
    main()
