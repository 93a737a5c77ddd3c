"""What the retention term costs and buys: one skill, trained with it and without it.

    python -m tools.benchmarks.retention base.cmf TRAIN HELD_OUT --method ffn

Agreement is the share of the backbone's own reply tokens that the skill still predicts, on general
prompts that training never saw. Without the term, the canaries watch held-out examples.
"""

import argparse
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from cmfjax import cmf
from cmfjax.cli.allocator import keep_freed_memory
from cmfjax.data import read_examples
from cmfjax.data.builtin import general_splits
from cmfjax.engine.scoring import score_replies
from cmfjax.model import bf16_compute, generate, load
from cmfjax.model.packing import Example
from cmfjax.skills.tuning.training import train_skill
from cmfjax.teach.examples import ordinary_prompts, task_examples
from cmfjax.teach.methods.choice import METHODS
from cmfjax.teach.settings import RunSettings
from tools.support.timing import describe_machine

UNSEEN_PROMPTS = 64
WEIGHTS = 3.0, 0.0


def own_replies(model, part, count, tokens=RunSettings.reply_tokens):
    prompts = ordinary_prompts(model, general_splits()[part], count, tokens)
    return [Example(*pair) for pair in zip(prompts, generate(model, prompts, tokens), strict=True)]


def train(model, method, recipe, task, held_out):
    general, anchors = task[:1], held_out[: method.pace.anchors]
    if recipe.retention_weight:
        count = method.reply_count(recipe)
        replies = own_replies(model, "calibration", count)
        general, anchors = replies[method.pace.anchors :], replies[: method.pace.anchors]
    trained = train_skill(model, task, general, anchors, recipe)
    weights = recipe.form.overlay(model.weights, trained.params)
    return replace(model, weights=weights), trained.log["refusals"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("examples", type=Path, nargs=2, help="to train on, and to score")
    parser.add_argument("--method", choices=("ffn", "lora"), required=True)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    args = parser.parse_args()
    keep_freed_memory()
    with bf16_compute() if args.precision == "bf16" else nullcontext():
        model = load(args.model, frame="cmf-im-v1")
    rows = [read_examples(path) for path in args.examples]
    task, held_out = (task_examples(own, model.frame) for own in rows)
    unseen = own_replies(model, "gate", UNSEEN_PROMPTS)
    print(describe_machine())
    print("| Weight | Seconds | Exact match | Agreement | Refusals |", "| --- " * 5 + "|", sep="\n")
    kind = METHODS[args.method]
    for weight in WEIGHTS:
        method = kind(kind.Settings(epochs=args.epochs, retention_weight=weight), rows[0])
        recipe = method.recipe(task, cmf.open(args.model).header)
        start = time.perf_counter()
        taught, refusals = train(model, method, recipe, task, held_out)
        seconds = time.perf_counter() - start
        own, general = score_replies(taught, held_out), score_replies(taught, unseen)
        exact = (own.predicted == own.tokens).mean()
        agreement = general.predicted.sum() / general.tokens.sum()
        print(f"| {weight:g} | {seconds:.0f} | {exact:.3f} | {agreement:.3f} | {refusals} |")


if __name__ == "__main__":
    main()
