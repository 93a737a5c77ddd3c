"""Training time until exact match on held-out examples reaches 0.90, beside peft's LoRA.

Both sides learn the task alone, from the same tokens, in batches of 16 on a cosine schedule. LoRA
has no retention term, so cmfjax's has no weight here. peft gets batches of like length, projects
only the labelled positions, and keeps the best of its settings. Compiling is timed, scoring not.
"""

import math
import random
import sys
import time
from dataclasses import replace
from itertools import count

import jax
import peft
import torch
import transformers

from cmfjax.data import read_examples
from cmfjax.model.teacher_forcing import score_replies
from cmfjax.packing import IGNORED
from cmfjax.skills.ffn_record import initial_params, overlay
from cmfjax.skills.ffn_step import train_step
from cmfjax.skills.ffn_training import Recipe, prepare
from cmfjax.teach.config import TeachConfig as Defaults
from cmfjax.teach.learning import task_examples
from cmfjax.training import Bounds, Guard

from .table import Row

TARGET, STEPS, BATCH, WARMUP = 0.9, 240, 16, 20
SCORED_AFTER = range(120, STEPS + 1, 20)
LORA_RANK = 16
# Lengths are matched within this many batches, which keeps labels mixed.
POOL = 8


def _seconds_to_target(name, steps, exact_match, limit=math.inf):
    """`steps` does one step of training each time it is advanced."""
    seconds = 0
    for step in range(1, STEPS + 1):
        start = time.perf_counter()
        next(steps)
        if (seconds := seconds + time.perf_counter() - start) > limit:
            break
        if step in SCORED_AFTER:
            score = exact_match()
            print(f"{name}: {score:.3f} after {step} steps, {seconds:.0f} s", file=sys.stderr)
            if score >= TARGET:
                return seconds
    return math.inf


def _ours(model, train, held_out):
    depth, state = model.config.layers, None
    recipe = Recipe(
        layers=range(depth - math.ceil(depth / 5), depth),
        steps=STEPS,
        learning_rate=Defaults.learning_rate,
        batch_size=BATCH,
        retention_batch_size=1,
        retention_weight=0,
        bounds=Bounds(retention=-1, drift=math.inf),
        check_every=SCORED_AFTER.step,
        seed=0,
    )

    def steps():
        nonlocal state
        lesson, guard = prepare(model, train, train[:1], train[:1], recipe)
        state = jax.jit(Guard.init)(
            guard, initial_params(model.config, model.weights, recipe.layers)
        )
        while True:
            state, _ = jax.block_until_ready(train_step(lesson, guard, state))
            yield

    def exact_match():
        scores = score_replies(
            replace(model, weights=overlay(model.weights, state.params)), held_out
        )
        return (scores.predicted == scores.tokens).mean()

    return _seconds_to_target("cmfjax", steps(), exact_match)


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


def _lora(source, layers, rate, train, held_out, limit):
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
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARMUP, STEPS)

    def steps():
        for batch in _training_batches(train):
            torch.nn.functional.cross_entropy(*_labelled_logits(model, batch)).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            yield

    @torch.no_grad()
    def exact_match():
        right = 0
        for batch in _like_lengths(held_out):
            logits, labels = _labelled_logits(model, batch)
            hits = (logits.argmax(-1) == labels).split([len(example.reply) for example in batch])
            right += sum(bool(reply.all()) for reply in hits)
        return right / len(held_out)

    return _seconds_to_target(f"LoRA on {layers} layers at {rate}", steps(), exact_match, limit)


def learning(bench):
    args = bench.args
    train, held_out = (task_examples(read_examples(path), bench.ours) for path in args.examples)
    ours, theirs = _ours(bench.ours, train, held_out), math.inf
    for layers, rate in args.lora:
        theirs = min(theirs, _lora(args.model, layers, rate, train, held_out, theirs))
    yield Row(f"Training to {TARGET:.2f} exact match", ours, {"peft LoRA": theirs}, 3.0, "s")
