"""The rates of transformers and peft in bf16: eager, with SDPA and a fused optimiser."""

import time
from functools import partial

import torch
import transformers

from . import rates
from .shapes import Work, random_ids, shape

_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@torch.inference_mode()
def _first_tokens(model, tokens):
    return model(tokens, logits_to_keep=1).logits.argmax(-1).tolist()


@torch.inference_mode()
def _decode(model, tokens, count):
    settings = {"do_sample": False, "eos_token_id": None, "max_new_tokens": count}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings).tolist()


def _train(model, tokens, work):
    import peft  # here, so that a machine without it still times the rest

    lora = peft.LoraConfig(r=work.rank, lora_alpha=2 * work.rank, target_modules=_PROJECTIONS)
    trained = [p for p in peft.get_peft_model(model, lora).parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=0, fused=True)
    half, times = work.example_tokens // 2, [time.perf_counter()]
    for _ in range(1 + work.rounds):
        for _ in range(work.steps_a_round):
            with torch.autocast(tokens.device.type, torch.bfloat16):
                logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=half).logits
                labels = tokens[:, -half:].flatten()
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter())
    return rates.training_rate(work, times)


def measure(name, device):
    config, work = shape(name), Work.for_model(name)
    torch.manual_seed(0)
    with torch.device(device):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()

    def tokens(rows, length):
        return torch.tensor(random_ids(config, rows, length), device=device)

    prefill = partial(_first_tokens, model, tokens(work.prompts, work.prompt_tokens))
    yield "prefill", partial(rates.prefill_rate, work, prefill)
    for count in work.sequences:
        decode = partial(_decode, model, tokens(count, work.context_tokens))
        yield f"decoding {count}", partial(rates.decoding_rate, work, count, decode)
    yield "LoRA step", partial(_train, model, tokens(work.batch, work.example_tokens + 1), work)
