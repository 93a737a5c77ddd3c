"""Exact match on held-out examples after training, beside peft's LoRA with half as long again.

cmfjax trains with the defaults of `teach --method lora`, guard and compiling included, and keeps
its last state. peft has the same rank and tokens, its faster precision, batches of like length,
logits only at the labels, and a schedule that ends with its time. Its best setting counts.
"""

import math
import random
import sys
import time
from dataclasses import replace
from itertools import count

import peft
import torch
import transformers

from cmfjax import cmf
from cmfjax.data import read_examples
from cmfjax.engine.scoring import score_replies
from cmfjax.model.linear.narrow import has_bf16_units
from cmfjax.model.packing import IGNORED
from cmfjax.skills.tuning.training import train_skill
from cmfjax.teach.examples import task_examples
from cmfjax.teach.methods.lora import Lora, LoraSettings

from .table import Row

PEER_TIME = 1.5
BATCH, WARMUP = 8, 0.05
# Lengths are matched within this many batches, which keeps labels mixed.
POOL = 8


def _ours(model, recipe, train, held_out):
    start = time.perf_counter()
    params = train_skill(model, train, train[:1], train[:4], recipe).params
    seconds = time.perf_counter() - start
    taught = replace(model, weights=recipe.form.overlay(model.weights, params))
    scores = score_replies(taught, held_out)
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
    return model.lm_head(hidden[labels != IGNORED]).float(), labels[labels != IGNORED]


def _lora(source, rank, layers, rate, train, held_out, seconds):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if has_bf16_units() else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    depth = model.config.num_hidden_layers
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
        layers_to_transform=list(range(max(depth - layers, 0), depth)),
    )
    trained = [p for p in peft.get_peft_model(model, settings).parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
    start, seen = time.perf_counter(), 0
    for batch in _training_batches(train):
        if (spent := (time.perf_counter() - start) / seconds) >= 1:
            break
        share = min(spent / WARMUP, (1 + math.cos(math.pi * spent)) / 2)
        optimizer.param_groups[0]["lr"] = rate * share
        torch.nn.functional.cross_entropy(*_labelled_logits(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seen += len(batch)
    score = _exact_match(model, held_out)
    print(f"peft, {layers} layers at {rate}: {score:.3f} after {seen} examples", file=sys.stderr)
    return score


@torch.no_grad()
def _exact_match(model, examples):
    right = 0
    for batch in _like_lengths(examples):
        logits, labels = _labelled_logits(model, batch)
        hits = (logits.argmax(-1) == labels).split([len(example.reply) for example in batch])
        right += sum(bool(reply.all()) for reply in hits)
    return right / len(examples)


def learning(bench):
    args, model = bench.args, bench.ours_by_precision["bf16" if has_bf16_units() else "f32"]
    rows = [read_examples(path) for path in args.examples]
    data = [task_examples(own, model.frame) for own in rows]
    recipe = Lora(LoraSettings(), rows[0]).recipe(data[0], cmf.open(bench.cmf_file("auto")).header)
    seconds, ours = _ours(model, recipe, *data)
    print(f"cmfjax: {ours:.3f} after {seconds:.0f} s", file=sys.stderr)
    allowed = PEER_TIME * seconds
    theirs = max(_lora(args.model, recipe.rank, *own, *data, allowed) for own in args.lora)
    peers = {f"peft after {allowed:.0f} s": 100 * theirs}
    yield Row("Training, exact match", 100 * ours, peers, f"% after {seconds:.0f} s")
