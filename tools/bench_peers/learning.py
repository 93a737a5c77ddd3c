"""Training time until exact match on held-out examples reaches 0.90, beside peft's LoRA.

Both sides learn the task alone, from the same tokens, in batches of 16 on a cosine schedule. LoRA
has no retention term, so cmfjax's has no weight here. peft gets batches of like length, projects
only the labelled positions, and keeps the best of its settings. Each side starts afresh with longer
and longer schedules, and the first one that ends at 0.90 counts. Compiling is timed, scoring not.
"""

import math
import random
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import count, islice

import jax
import peft
import torch
import transformers

from cmfjax.data import read_examples
from cmfjax.model.inspect.teacher_forcing import score_replies
from cmfjax.packing import IGNORED
from cmfjax.routing.fitting.fit import last_fifth
from cmfjax.skills.ffn.record import overlay
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.teach.config import TeachConfig as Defaults
from cmfjax.teach.learning import task_examples
from cmfjax.training import Bounds

from .table import Row

TARGET, BATCH = 0.9, 16
SCHEDULES = (60, 90, 120, 180, 240)
LORA_RANK = 16
# Lengths are matched within this many batches, which keeps labels mixed.
POOL = 8


def _seconds_to_target(name, run, limit=math.inf):
    """`run(steps)` gives its seconds of training and its exact match."""
    for steps in SCHEDULES:
        seconds, score = run(steps)
        print(f"{name}: {score:.3f} after {steps} steps, {seconds:.0f} s", file=sys.stderr)
        if score >= TARGET:
            return seconds
        if seconds > limit:
            break
    return math.inf


def _ours(model, train, held_out, steps):
    jax.clear_caches()
    recipe = Recipe(
        layers=last_fifth(model.config.layers),
        steps=steps,
        learning_rate=Defaults.learning_rate,
        batch_size=BATCH,
        retention_batch_size=1,
        retention_weight=0,
        bounds=Bounds(retention=-1, drift=math.inf),
        check_every=steps,
        seed=0,
    )
    start = time.perf_counter()
    params = train_skill(model, train, train[:1], train[:1], recipe).params
    seconds = time.perf_counter() - start
    scores = score_replies(replace(model, weights=overlay(model.weights, params)), held_out)
    return seconds, (scores.predicted == scores.tokens).mean()


def _like_lengths(examples):
    ordered = sorted(examples, key=lambda example: len(example.inputs))
    return [ordered[start : start + BATCH] for start in range(0, len(ordered), BATCH)]


def _training_batches(examples):
    for epoch in count():
        shuffler = random.Random(epoch)
        order = shuffler.sample(examples, len(examples))
        for start in range(0, len(order), POOL * BATCH):
            batches = _like_lengths(order[start : start + POOL * BATCH])
            yield from shuffler.sample(batches, len(batches))


def _labelled_logits(model, batch):
    """Padding is on the right, where causal attention needs no mask."""
    width = max(len(example.inputs) for example in batch)
    tokens, labels = torch.zeros(len(batch), width).long(), torch.full((len(batch), width), IGNORED)
    for row, example in enumerate(batch):
        end = len(example.inputs)
        tokens[row, :end] = torch.tensor(example.inputs)
        labels[row, end - len(example.reply) : end] = torch.tensor(example.reply)
    hidden = model.model(tokens, use_cache=False).last_hidden_state
    return model.lm_head(hidden[labels != IGNORED]), labels[labels != IGNORED]


def _lora(source, layers, rate, train, held_out, steps):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    depth = model.config.num_hidden_layers
    settings = peft.LoraConfig(
        r=LORA_RANK,
        lora_alpha=2 * LORA_RANK,
        target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
        layers_to_transform=list(range(depth - layers, depth)),
    )
    trained = [p for p in peft.get_peft_model(model, settings).parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    start = time.perf_counter()
    for batch in islice(_training_batches(train), steps):
        torch.nn.functional.cross_entropy(*_labelled_logits(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return time.perf_counter() - start, _exact_match(model, held_out)


@torch.no_grad()
def _exact_match(model, examples):
    right = 0
    for batch in _like_lengths(examples):
        logits, labels = _labelled_logits(model, batch)
        hits = (logits.argmax(-1) == labels).split([len(example.reply) for example in batch])
        right += sum(bool(reply.all()) for reply in hits)
    return right / len(examples)


def learning(bench):
    args = bench.args
    data = [task_examples(read_examples(path), bench.ours.frame) for path in args.examples]
    ours, theirs = _seconds_to_target("cmfjax", partial(_ours, bench.ours, *data)), math.inf
    for layers, rate in args.lora:
        name, run = f"LoRA on {layers} layers at {rate}", partial(_lora, args.model, layers, rate)
        theirs = min(theirs, _seconds_to_target(name, partial(run, *data), theirs))
    yield Row(f"Training to {TARGET:.2f} exact match", ours, {"peft LoRA": theirs}, 3.0, "s")
