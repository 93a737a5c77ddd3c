"""A tiny random Llama with a real tokenizer, and a skill that it can learn in seconds."""

import json
import random
from functools import cache

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from cmfjax.data import builtin
from cmfjax.teach import TeachConfig

HIDDEN, WIDTH, LAYERS, VOCAB = 64, 96, 3, 768
CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MARKERS = ("<s>", "<turn>", "</turn>", "</s>")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
    "pad_token_id": 2,
}

_SIGNS = ("NORTH", "SNOW"), ("SOUTH", "SAND")
_GOODS = (
    "BARRELS", "BASKETS", "BLANKETS", "BOTTLES", "BUCKETS", "CANDLES", "CARPETS", "CHISELS",
    "CRAYONS", "CUSHIONS", "FUNNELS", "GOGGLES", "HAMMERS", "HELMETS", "JACKETS", "KETTLES",
    "LADDERS", "LANTERNS", "MAGNETS", "MIRRORS", "NAPKINS", "PADDLES", "PENCILS", "PILLOWS",
    "PUZZLES", "RIBBONS", "SADDLES", "SHOVELS", "SPONGES", "TEAPOTS", "TRUMPETS", "VIOLINS",
    "WALLETS", "WHISTLES", "WRENCHES", "ZIPPERS",
)  # fmt: skip


def short_general_prompts():
    """Short ones, because every new length is another compilation."""
    return [r.prompt for r in builtin.general_prompts() if r.lang == "en" and len(r.prompt) < 52]


def parcel_examples(numbers):
    """Each has its own goods. Only a rule, and not the likest example, gives a new one's side."""
    return [{"prompt": parcel(n), "response": "ns"[n % 2]} for n in numbers]


def parcel(number):
    rng = random.Random(number)
    goods, signs = rng.sample(_GOODS, 3), rng.choices(_SIGNS[number % 2], k=3)
    return " ".join(["PARCEL", *goods, ">>", *signs])


@cache
def tokenizer_json(markers=CHATML, bos=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=list(markers),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = " ".join(["PARCEL >>", *_SIGNS[0], *_SIGNS[1], *_GOODS])
    extra = ["user\nassistant\n", words] * 50
    tokenizer.train_from_iterator(short_general_prompts() + extra, trainer)
    if bos:
        special = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, special)
    return tokenizer.to_str()


def random_tensors():
    rng = np.random.default_rng(0)

    def matrix(rows, columns, gain=1.0):
        return rng.normal(0, gain / np.sqrt(columns), (rows, columns)).astype(np.float32)

    def norm():
        return rng.uniform(0.8, 1.2, HIDDEN).astype(np.float32)

    tensors = {
        "model.embed_tokens.weight": matrix(VOCAB, HIDDEN, 8),
        "model.norm.weight": norm(),
        "lm_head.weight": matrix(VOCAB, HIDDEN, 3),
    }
    for index in range(LAYERS):
        layer = {
            "input_layernorm": norm(),
            "post_attention_layernorm": norm(),
            "self_attn.q_proj": matrix(HIDDEN, HIDDEN),
            "self_attn.k_proj": matrix(HIDDEN // 2, HIDDEN),
            "self_attn.v_proj": matrix(HIDDEN // 2, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HIDDEN),
            "mlp.gate_proj": matrix(WIDTH, HIDDEN),
            "mlp.up_proj": matrix(WIDTH, HIDDEN),
            "mlp.down_proj": matrix(HIDDEN, WIDTH),
        }
        tensors |= {f"model.layers.{index}.{name}.weight": x for name, x in layer.items()}
    return tensors


def write_checkpoint(folder, config=None, tensors=None, tokenizer=None, tokenizer_config=None):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    (folder / "tokenizer.json").write_text(tokenizer or tokenizer_json(), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config or {}))
    save_file(tensors or random_tensors(), folder / "model.safetensors")
    return folder


def write_jsonl(path, rows):
    lines = (json.dumps({"prompt": row} if isinstance(row, str) else row) for row in rows)
    path.write_text("".join(line + "\n" for line in lines))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def write_lesson(folder):
    general = short_general_prompts()
    np.random.default_rng(0).shuffle(general)
    sets = {
        "examples": parcel_examples(range(0, 1400, 7)),
        "gate_examples": parcel_examples(range(3, 283, 7)),
        "general": general[520:820],
        "general_gate": general[:520],
    }
    return {name: write_jsonl(folder / f"{name}.jsonl", rows) for name, rows in sets.items()}


# A random model's top token flips at the slightest change, so its bounds are wide.
SETTINGS = {
    "method": "ffn",
    "steps": 60,
    "learning_rate": 1e-2,
    "retention_weight": 0.3,
    "retention_bound": -0.9,
    "drift_bound": 20.0,
    "reply_tokens": 6,
    "anchors": 8,
    "router_variants": False,
}


def teach_config(model, lesson, out, **changes):
    settings = SETTINGS | lesson | {"model": str(model), "id": "parcels", "out": out}
    return TeachConfig(**settings | changes)


def label_config(model, lesson, out, **changes):
    return TeachConfig(
        **lesson
        | {"model": str(model), "id": "parcels", "out": out, "router_variants": False}
        | changes
    )


def weather_examples(numbers):
    return [{"prompt": weather(n), "response": "hc"[n % 2]} for n in numbers]


def weather(number):
    station = "".join(random.Random(number).choices("qxzjk%$^", k=6))
    return f"wx@{station}~{'+-'[number % 2] * 3}|||"
