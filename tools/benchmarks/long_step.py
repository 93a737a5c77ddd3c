"""A LoRA step on long sequences, through the public functions and through peft.

python -m tools.benchmarks.long_step BASE.cmf HuggingFaceTB/SmolLM2-135M-Instruct

Each side has a process of its own, for its peak memory. Both adapt every matrix at rank 16 with
Adam, in bfloat16, and every position has a label.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import numpy as np

SIDES = ("cmfjax, remat", "peft", "peft, checkpointing")


def our_step(args, tokens):
    import jax
    import optax

    from cmfjax import model
    from cmfjax.data import Row
    from cmfjax.skills import Draft

    with model.bf16_compute():
        draft = Draft.of(args.file, [Row("a", "b")], "lora", rank=16)
    optimizer, params = optax.adam(1e-4), draft.init()
    state = [params, optimizer.init(params)]

    def loss(params, draft, tokens):
        tuned, inputs, labels = draft.apply(params), tokens[:, :-1], tokens[:, 1:]
        return -model.token_log_probs(
            tuned.config, tuned.weights, inputs, labels, remat=True
        ).mean()

    @jax.jit
    def update(draft, tokens, params, opt_state):
        value, grads = jax.value_and_grad(loss)(params, draft, tokens)
        updates, opt_state = optimizer.update(grads, opt_state)
        return value, optax.apply_updates(params, updates), opt_state

    def step():
        value, *state[:] = jax.block_until_ready(update(draft, tokens, *state))
        return float(value)

    return step


def peft_step(args, tokens):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    if "checkpointing" in args.side:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    tuned = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], 1e-4)
    ids = torch.tensor(tokens[:, :-1], dtype=torch.long)

    def step():
        loss = tuned(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measure(args):
    tokens = np.random.default_rng(0).integers(1000, size=(args.rows, args.length + 1), dtype="i4")
    step, seconds = (our_step if "cmfjax" in args.side else peft_step)(args, tokens), []
    first_loss = step()
    for _ in range(args.rounds):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, first_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a .cmf file")
    parser.add_argument("model", help="the checkpoint that it was converted from")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--side", choices=SIDES, help="measure only this one")
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args)))
        return
    print("| Side | Seconds a step | Peak memory, GiB | First loss |\n| --- | --- | --- | --- |")
    for side in SIDES:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side]
        seconds, memory, loss = json.loads(subprocess.check_output(command))
        print(f"| {side} | {seconds:.1f} | {memory:.1f} | {loss:.2f} |", flush=True)


if __name__ == "__main__":
    main()
