"""Run a real model's exports in peft and in llama.cpp, and compare them with cmfjax.

    python -m tools.checks.exports

The model gets a LoRA skill with seeded factors. Each comparison is also made against the backbone,
where it must fail, or the skill would be too weak to show anything.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from cmfjax import cmf
from cmfjax.data.builtin import general_prompts
from cmfjax.data.rows import shuffled
from cmfjax.model import convert, export, forward, generate, load
from cmfjax.skills.lora.record import Module, append_lora_skill
from tools.support.servers import PEERS, as_type, llama_server, user

SKILL, RANK = "seeded", 8
MOST_LOGIT_GAP, PROMPTS, LEAST_EQUAL, TOKENS = 2e-3, 20, 19, 32
# llama.cpp rounds activations to the type of the weights, and its keys and values to float16.
UNROUNDED = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def add_seeded_skill(path, skill=SKILL, rank=RANK, size=0.04):
    rng, modules = np.random.default_rng(0), {}
    for name, entry in cmf.open(path).tensors.items():
        if name.endswith("_proj.weight"):
            rows, columns = entry.shape
            a, b = (
                np.float32(rng.normal(0, size, shape)) for shape in ((rank, columns), (rows, rank))
            )
            modules[name.removesuffix(".weight")] = Module(a, b, 2.0)
    append_lora_skill(path, skill, modules, "cmf-im-v1", {})


def peft_gap(source, folder, models, text):
    """The largest difference from each model's logits."""
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = np.array([models[0].frame.encode_prompt(text)])
    with torch.inference_mode():
        theirs = peft.PeftModel.from_pretrained(base, folder)(torch.tensor(tokens)).logits.numpy()
    return [float(np.abs(forward(m.config, m.weights, tokens) - theirs).max()) for m in models]


def equal_replies(peers, file, models, texts, *flags):
    """How many of llama.cpp's replies each model gives. It frames and tokenises by itself."""
    with llama_server(peers, file, "--ctx-size", 1024, "--parallel", 1, *flags) as server:
        theirs = [server.chat(user(text), max_tokens=TOKENS).text.strip() for text in texts]
    frame = models[0].frame
    prompts = [*map(frame.encode_prompt, texts)]
    replies = (map(frame.decode, generate(model, prompts, TOKENS)) for model in models)
    return [sum(a.strip() == b for a, b in zip(ours, theirs, strict=True)) for ours in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", type=Path, default=PEERS, help="where `make` installed them")
    args = parser.parse_args()
    texts = [row.prompt for row in shuffled(general_prompts()) if row.lang == "en"][:PROMPTS]
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name), Path(name, "model.cmf")
        convert(args.model, path)
        add_seeded_skill(path)
        skill, backbone = load(path, SKILL), load(path)
        for format in ("peft", "gguf"):
            export(
                path, folder / format, SKILL, general=texts[:2], format=format, allow_inactive=True
            )
        export(path, folder / "plain", format="gguf")
        gap, control = peft_gap(args.model, folder / "peft", [skill, backbone], " ".join(texts[:4]))
        print(f"peft: logits within {gap:.1e}; {control:.1f} from the backbone's", flush=True)
        merged, unlike = equal_replies(
            args.peers, folder / "gguf/model.gguf", [skill, backbone], texts
        )
        print(f"llama.cpp, the skill: {merged} of {PROMPTS} equal; {unlike} equal the backbone's")
        [plain] = equal_replies(args.peers, folder / "plain/model.gguf", [backbone], texts)
        print(f"llama.cpp, the backbone: {plain} of {PROMPTS} equal")
        widened = as_type(args.peers, folder / "plain/model.gguf", "F32")
        [unrounded] = equal_replies(args.peers, widened, [backbone], texts, *UNROUNDED)
        print(f"llama.cpp, the backbone with no rounding: {unrounded} of {PROMPTS} equal")
    if not (gap <= MOST_LOGIT_GAP < control and min(merged, plain) >= LEAST_EQUAL > unlike):
        raise SystemExit("failed")


if __name__ == "__main__":
    main()
