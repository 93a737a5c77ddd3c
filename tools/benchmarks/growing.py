"""A label skill that grows from its traffic, on Banking77, with that set's labels as the teacher.

python -m tools.benchmarks.growing BASE.cmf FOLDER --plot docs/images/growing.png

The skill starts from ten examples a label. The other training messages come as traffic, a third
in each round, through a real server. Then the first round is repeated with planted faults.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cmfjax.data import Columns, read_examples
from cmfjax.data.rows import distinct, shuffled
from cmfjax.routing import Lanes
from tools.examples.stand_in_teacher import standing_in
from tools.support.servers import cmfjax_server, user
from tools.support.timing import describe_machine

ROUNDS, PRECISION = 3, 0.9
# A fallback answers what it declines, so the first version may decline most.
LENIENT = ("--min-precision", PRECISION, "--min-recall", 0.3, "--min-score", 0.3)


def run(folder, name, *arguments):
    """Whether the command put a version in service, and its seconds."""
    command = [
        sys.executable,
        "-m",
        "cmfjax",
        *map(str, arguments),
        "--out",
        folder / f"{name}.cmf",
    ]
    start = time.perf_counter()
    with (folder / f"{name}.txt").open("w") as said:
        code = subprocess.run([*command, "--force"], stdout=said, stderr=said).returncode
    if code not in (0, 1):
        raise SystemExit(f"{arguments[0]} failed; see {said.name}")
    return code == 0, time.perf_counter() - start


def measure(path, rows):
    """The share answered locally, the precision there, and the accuracy when pinned."""
    lanes, prompts = Lanes(path), [row.prompt for row in rows]
    taken = np.array([decision.skill is not None for decision in lanes.decide(prompts)])
    pinned = lanes.decide(prompts, "intents")
    right = np.array([d.choice.label == row.response for d, row in zip(pinned, rows, strict=True)])
    return taken.mean(), right[taken].mean(), right.mean()


def replay(path, log, rows, answer, feedback=None):
    """Returns how often the teacher was asked."""
    with standing_in(answer) as teacher:
        flags = ("--log", log, "--fallback", teacher.url, "--fallback-model", "labels")
        with cmfjax_server(path, *flags) as server, ThreadPoolExecutor(4) as pool:

            def ask(row):
                reply = json.loads(
                    server.fetch("/v1/chat/completions", {"messages": user(row.prompt)})
                )
                if feedback:
                    server.fetch("/v1/feedback", {"id": reply["id"], "response": feedback[row]})

            list(pool.map(ask, rows))
        return len(teacher.asked)


def plot(points, out):
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    names = ("Answered locally", "Precision there", "Traffic so far that went to the teacher")
    for name, values in zip(names, zip(*points, strict=True), strict=True):
        axes.plot(values, marker="o", label=name)
    axes.set(xlabel="Round", ylabel="Share", ylim=(0, 1.02), xticks=range(len(points)))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(out, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .cmf file")
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--plot")
    args = parser.parse_args()
    folder = args.folder
    folder.mkdir()
    train, test = (
        read_examples(args.data / f"banking77.{part}.csv", Columns("text", "category"))
        for part in ("train", "test")
    )
    by_label, truth = defaultdict(list), {row.prompt: row.response for row in train}
    for row in shuffled(distinct(train)):
        by_label[row.response].append(row)
    first = [
        {"prompt": r.prompt, "response": r.response} for own in by_label.values() for r in own[:10]
    ]
    traffic = shuffled(row for own in by_label.values() for row in own[10:])
    (folder / "first.json").write_text(json.dumps(first, indent=1), "utf-8")
    lesson = ("--model", args.model, "--id", "intents", "--examples", folder / "first.json")

    def show(name, title, outcome, asked, earlier=0):
        if not (folder / f"{name}.cmf").exists():
            (folder / f"{name}.cmf").symlink_to(f"{earlier}.cmf")
        found = measure(folder / f"{name}.cmf", test)
        serves, seconds = "yes" if outcome[0] else "no", outcome[1]
        figures = " | ".join(f"{value:.3f}" for value in found)
        print(
            f"| {title} | {asked} | {serves} | {figures} | {seconds:.0f} |",
            flush=True,
        )
        return found

    def improve(name, earlier, log):
        return run(
            folder, name, "improve", folder / f"{earlier}.cmf", "--skill", "intents", "--log", log
        )

    print(describe_machine() + "\n")
    print("| Round | Asked the teacher | In service | Local | Precision | Pinned | Seconds |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    if not (taught := run(folder, "0", "teach", *lesson, *LENIENT))[0]:
        raise SystemExit(f"the first version failed its gates; see {folder / '0.txt'}")
    points = [(*show("0", "0", taught, "")[:2], np.nan)]
    asked = sent = 0
    for number in range(1, ROUNDS + 1):
        rows, log = traffic[number - 1 :: ROUNDS], folder / "traffic.jsonl"
        now = replay(folder / f"{number - 1}.cmf", log, rows, truth.get)
        asked, sent = asked + now, sent + len(rows)
        found = show(
            number, number, improve(number, number - 1, log), f"{now} of {len(rows)}", number - 1
        )
        points.append((*found[:2], asked / sent))
    if args.plot:
        plot(points, args.plot)

    rng, labels, rows = random.Random(0), sorted(by_label), traffic[::ROUNDS]
    following = dict(zip(labels, labels[1:] + labels[:1], strict=True))
    wrong = {r: following[r.response] if rng.random() < 0.3 else r.response for r in rows}
    faults = {
        "30% wrong feedback": (lambda _: "I cannot say.", wrong),
        "a teacher that gives the next label": (lambda text: following[truth[text]], None),
    }
    for number, (title, fault) in enumerate(faults.items()):
        replay(folder / "0.cmf", log := folder / f"fault-{number}.jsonl", rows, *fault)
        show(f"fault-{number}", f"1, with {title}", improve(f"fault-{number}", 0, log), "")


if __name__ == "__main__":
    main()
