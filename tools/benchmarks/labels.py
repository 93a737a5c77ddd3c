"""Teach label skills on public sets, and score them beside the cheap alternatives.

    make data && python -m tools.benchmarks.labels banking77 ten-each clinc150 issues [--tune]

Each is a whole `teach` with its defaults, gated on the set's own test file. Training rows that
repeat a test row are left out. No label depends on the backbone, so a tiny one keeps G2 short.
"""

import argparse
import csv
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from cmfjax.cli.runtime import cache_folder, configure_jax
from cmfjax.data import Columns, Row, read_examples, read_prompts
from cmfjax.data.rows import distinct, shuffled
from cmfjax.data.values import MAX_CHARACTERS
from cmfjax.model.encoder.network import meaning
from cmfjax.routing import Lanes
from cmfjax.teach import TeachConfig, teach
from tests.support import tiny
from tools.support.timing import describe_machine

DATA = Path(__file__).parents[2] / "data"


def banking77():
    files = (DATA / f"banking77.{part}.csv" for part in ("train", "test"))
    train, test = (read_examples(file, Columns(response="category")) for file in files)
    return {"examples": train, "gate_examples": test}, {"exclude_general": ["money"]}, []


def ten_each():
    sets, settings, outside = banking77()
    seen, tested = Counter(), {row.digest for row in sets["gate_examples"]}
    rows = (row for row in shuffled(distinct(sets["examples"])) if row.digest not in tested)
    few = [row for row in rows if not seen.update([row.response]) and seen[row.response] <= 10]
    return sets | {"examples": few}, settings, outside


def clinc150():
    """Its 150 intents cover most built-in prompts, so the general ones are public questions."""
    parts = json.loads((DATA / "clinc150.json").read_text("utf-8"))
    rows = {name: [Row(*pair) for pair in pairs] for name, pairs in parts.items()}
    near = [Row(row.prompt) for row in rows["oos_train"] + rows["oos_val"]]
    files = (DATA / f"general.{part}.jsonl" for part in ("gate", "calibration"))
    others = [r for f in files for r in read_prompts(f) if not r.src.startswith(("clinc", "snips"))]
    sets = {
        "examples": rows["train"],
        "calibration_examples": rows["val"],
        "gate_examples": rows["test"],
        "near_miss": near,
        "general": others[600:],
        "general_gate": others[:600],
    }
    return sets, {}, [row.prompt for row in rows["oos_test"]]


def issues():
    """A few rows are cut at the limit of a cell."""
    csv.field_size_limit(1 << 20)

    def rows(part):
        with (DATA / f"issues.{part}.csv").open(newline="", encoding="utf-8") as file:
            texts = ((f"{r['title']}\n\n{r['body']}", r["label"]) for r in csv.DictReader(file))
            return [Row(text[:MAX_CHARACTERS], label) for text, label in texts]

    sets = {"examples": rows("train"), "gate_examples": rows("test")}
    return sets, {"exclude_general": ["programming"]}, []


SETS = {f.__name__.replace("_", "-"): f for f in (banking77, ten_each, clinc150, issues)}


def frozen_with_regression(lanes, train, test):
    """The same encoder's vectors, which `make test-peers` compares with transformers'."""
    known, asked = (meaning(lanes.phi([row.prompt for row in rows])) for rows in (train, test))
    peer = GridSearchCV(LogisticRegression(max_iter=300), {"C": [3, 10, 30, 100]}, cv=3)
    peer.fit(known, [row.response for row in train])
    return peer.score(asked, [row.response for row in test])


def on_the_whole_file(lanes, test, judged):
    """As published figures are. The gate leaves out near copies, and has scored the others."""
    scores = {row["prompt"]: (row["score_routed"], row["score_after"]) for row in judged}
    rest = [row for row in test if row.prompt not in scores]
    sides = (lanes.decide([row.prompt for row in rest], route) for route in ("auto", "labels"))
    for row, *both in zip(rest, *sides, strict=True):
        scores[row.prompt] = [bool(d.skill) and d.choice.label == row.response for d in both]
    routed, pinned = np.mean([*scores.values()], 0)
    return {"whole file, routed": routed, "whole file, pinned": pinned}


def without_the_router(lanes, test, outside):
    """As CLINC150 is usually scored, by the classifier's own thresholds."""
    own, others = (lanes.decide(texts, "labels") for texts in ([r.prompt for r in test], outside))
    pairs = zip(own, test, strict=True)
    right = [not d.choice.doubt and d.choice.label == row.response for d, row in pairs]
    declined = [bool(d.choice.doubt) for d in others]
    return {"by the head alone": np.mean(right), "which declines": np.mean(declined)}


def measure(name, args, folder):
    sets, settings, outside = SETS[name]()
    gating = {row.digest for key in sets if "gate" in key for row in sets[key]}
    for key, rows in sets.items():
        sets[key] = rows = [row for row in rows if "gate" in key or row.digest not in gating]
        lines = ({"prompt": row.prompt, "response": row.response} for row in rows)
        settings[key] = tiny.write_jsonl(folder / f"{key}.jsonl", lines)
    model = tiny.write_checkpoint(folder / "tiny", {"max_position_embeddings": 2048})
    chosen = {"encoder": args.encoder, "tune_encoder": args.tune, "out": folder / "labels.cmf"}
    start = time.monotonic()
    config = TeachConfig(model=model, id="labels", **chosen, **settings)
    report = teach(config, cache=cache_folder("states") if args.cache else None)
    seconds, quality = time.monotonic() - start, report["gates"]["quality"]
    found = {
        "routed": quality["routed"]["rate"],
        "pinned": quality["skill"]["rate"],
        "TF-IDF": quality["baselines"]["tfidf"]["rate"],
    }
    lanes = Lanes(report["out"], include_quarantine=True)
    found |= on_the_whole_file(lanes, distinct(sets["gate_examples"]), quality["rows"])
    if args.peer:
        train = sets["examples"] + sets.get("calibration_examples", [])
        found["the encoder with regression"] = frozen_with_regression(
            lanes, train, distinct(sets["gate_examples"])
        )
    if outside:
        found["out of scope declined"] = np.mean([not d.skill for d in lanes.decide(outside)])
        found |= without_the_router(lanes, distinct(sets["gate_examples"]), outside)
    print(f"{name}, {quality['n']} to test:", *(f"{k} {v:.3f};" for k, v in found.items()), end=" ")
    print(
        f"{report['status']} in {seconds:.0f} s, of which the head {report['seconds']['head']:.0f}"
    )
    for verdict in report["verdicts"]:
        if not verdict["pass"] or "G3" in verdict["gate"]:
            print(f"  {verdict['gate']}: {verdict['evidence']}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--encoder")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--peer", action="store_true", help="also score logistic regression on φ")
    parser.add_argument("--cache", action="store_true", help="keep φ, which spoils the timings")
    args = parser.parse_args()
    configure_jax()
    print(describe_machine())
    for name in args.sets:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, args, Path(folder))


if __name__ == "__main__":
    main()
