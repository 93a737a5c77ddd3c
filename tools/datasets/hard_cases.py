"""Write the inputs of four hard cases for `teach`, and print the commands that run them.

    python -m tools.datasets.hard_cases PROMPTS OUT [--model M]

PROMPTS holds `banking.{train,calibration,gate}.jsonl` and `general.calibration.jsonl`, which pads
the long rows. The runs use the built-in general prompts.
"""

import argparse
import json
import shlex
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from cmfjax.data import read_examples, read_prompts
from cmfjax.data.builtin import BICYCLE, general_splits
from cmfjax.data.rows import shuffled
from cmfjax.data.splits import split
from cmfjax.model.hf.checkpoint import Checkpoint
from cmfjax.teach.reading import NEAR_MISS_SHARES

FEW_EXAMPLES, LONG_EXAMPLES, LONG_TOKENS, LONG_INTENTS = 300, 120, 500, 4
COPIES = 10
# Of the intents in alphabetical order, every fourth is left untaught.
UNTAUGHT = slice(3, None, 4)


def write(path, rows):
    lines = (json.dumps({"prompt": row.prompt, "response": row.response}) for row in rows)
    path.write_text("".join(line + "\n" for line in lines))
    return path


def lengthened(rows, filler, frame):
    """Each message after enough unrelated lines to make a row of about `LONG_TOKENS`."""
    lines = cycle(
        row.prompt for row in shuffled(filler) if row.lang == "en" and len(row.prompt) < 80
    )
    for row in rows:
        text, reply = f"\nLatest message: {row.prompt}", frame.encode_reply(row.response)
        while len(frame.encode_prompt(f"Chat log:\n{text}")) + len(reply) < LONG_TOKENS:
            text = f"{next(lines)}\n{text}"
        yield replace(row, prompt=f"Chat log:\n{text}")


def multiplied(rows):
    """Each row `COPIES` times, numbered so that no two prompts are the same."""
    return [replace(row, prompt=f"{n}. {row.prompt}") for row in rows for n in range(COPIES)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    out = args.out
    out.mkdir(parents=True, exist_ok=True)
    train, calibration, gate = (
        read_examples(args.prompts / f"banking.{part}.jsonl")
        for part in ("train", "calibration", "gate")
    )
    filler = read_prompts(args.prompts / "general.calibration.jsonl")
    intents = sorted({row.response for row in train})

    def show(*words):
        print(shlex.join(["cmfjax", *map(str, words)]))

    def teach(name, examples, *flags):
        target = ("--model", args.model, "--id", name, "--out", out / f"{name}.cmf")
        show("teach", *target, "--examples", examples, *flags)

    print(f"# {FEW_EXAMPLES} examples in all, which teach splits")
    teach("few", write(out / "few.jsonl", shuffled(train)[:FEW_EXAMPLES]))

    print(f"# {LONG_EXAMPLES} rows of {LONG_TOKENS} tokens, of {LONG_INTENTS} intents")
    source = Checkpoint.open(args.model)
    chosen = [row for row in shuffled(train) if row.response in intents[:LONG_INTENTS]]
    frame = source.frames.classic
    long = lengthened(chosen[:LONG_EXAMPLES], filler, frame)
    teach("long", write(out / "long.jsonl", long), "--steps", 24)

    print(
        f"# The bicycle data {COPIES} times over. Copies cross splits, so its scores say nothing."
    )
    examples = write(out / "large.jsonl", multiplied(read_examples(BICYCLE)))
    general_gate = write(out / "large.general.jsonl", multiplied(general_splits()["gate"]))
    teach("large", examples, "--general-gate", general_gate)

    untaught = intents[UNTAUGHT]
    print(f"# Near misses: {', '.join(untaught)}")
    examples, gate_examples = (
        write(out / f"taught.{name}.jsonl", [row for row in rows if row.response not in untaught])
        for name, rows in (("train", train), ("gate", gate))
    )
    near = [row for row in (*train, *calibration, *gate) if row.response in untaught]
    # Routing does not depend on how long the skill trains.
    flags = ("--gate-examples", gate_examples, "--steps", 40)
    teach("with", examples, *flags, "--near-miss", write(out / "near.jsonl", near))
    teach("without", examples, *flags)
    print("# The same held-out near misses, without the flag. They are too few for G3: it exits 1.")
    held_out = write(out / "near.gate.jsonl", split(near, NEAR_MISS_SHARES, "fit")["gate"])
    flags = ("--prompts-jsonl", held_out, "--expect", "backbone", "--include-quarantine")
    show("route-eval", out / "without.cmf", *flags)


if __name__ == "__main__":
    main()
