"""cmfjax's rates in bf16, with the command line's XLA settings. Its training step is guarded."""

import math
import time
from functools import partial

from cmfjax.cli.runtime import configure_jax
from cmfjax.model import generate
from cmfjax.model.packing import Example
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.teach.preflight.machine import peak_memory
from cmfjax.training import Bounds

from . import rates
from .models import random_model
from .shapes import Work, random_ids, shape


def lora_lesson(config, work):
    """Examples of `work.example_tokens` inputs each, and a recipe that adapts every layer."""
    half = work.example_tokens // 2
    rows = random_ids(config, work.batch, work.example_tokens + 1)
    recipe = Recipe(
        layers=range(config["num_hidden_layers"]),
        steps=(1 + work.rounds) * work.steps_a_round,
        learning_rate=1e-4,
        batch_size=work.batch,
        retention_batch_size=1,
        retention_weight=0,
        bounds=Bounds(retention=-1, drift=math.inf),
        check_every=work.steps_a_round,
        seed=0,
        rank=work.rank,
    )
    return [Example(ids[:-half], ids[-half:]) for ids in rows], recipe


def _train(model, config, work):
    (examples, recipe), times = lora_lesson(config, work), [time.perf_counter()]

    def progress(task, done, total):
        if task == "Training":
            times.append(time.perf_counter())

    log = train_skill(model, examples, examples[:1], examples[:4], recipe, progress=progress).log
    losses = log["curves"]["task_loss"]
    found = {"pass": not log["failure"] and losses[-1] < losses[0], "peak_memory": peak_memory()}
    return rates.training_rate(work, times) | found


def measure(name, half="all"):
    configure_jax()
    config, work = shape(name), Work.for_model(name)
    model = random_model(config, "bf16")
    if half != "training":
        prompts = random_ids(config, work.prompts, work.prompt_tokens)
        yield "prefill", partial(rates.prefill_rate, work, partial(generate, model, prompts, 1))
        for count in work.sequences:
            prompts = random_ids(config, count, work.context_tokens)
            decode = partial(generate, model, prompts, rows=None if count > 1 else 1)
            yield f"decoding {count}", partial(rates.decoding_rate, work, count, decode)
    if half != "inference":
        yield "LoRA step", partial(_train, model, config, work)
