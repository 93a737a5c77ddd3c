"""A tiny random BERT, in the folder that sentence-transformers would save."""

import json
import re
import string
from collections import Counter

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from cmfjax.data import builtin
from tests.support import tiny

HIDDEN, WIDTH, LAYERS, HEADS, WINDOW, VOCAB = 48, 64, 2, 4, 32, 1200
CONFIG = {
    "model_type": "bert",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "vocab_size": VOCAB,
    "max_position_embeddings": WINDOW,
    "layer_norm_eps": 1e-12,
}


def tokenizer_json():
    """Listed and not trained, as WordPiece's trainer breaks ties at random."""
    texts = [*tiny.short_general_prompts(), *map(tiny.parcel, range(300))]
    texts += [row.prompt for row in builtin.courtesies()] * 2
    words = Counter(re.findall("[a-z]{2,}", " ".join(texts).lower()))
    letters = string.ascii_lowercase + string.digits
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *string.punctuation]
    pieces += [f"##{letter}" for letter in letters]
    pieces += [word for word, _ in words.most_common(VOCAB - len(pieces))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.enable_truncation(8)  # as published tokenizers do, and the reader must not
    return tokenizer.to_str()


def random_tensors(seed=0):
    rng = np.random.default_rng(seed)
    tensors = {
        f"embeddings.{name}_embeddings.weight": rng.normal(0, spread, (rows, HIDDEN))
        for name, rows, spread in (
            ("word", VOCAB, 1),
            ("position", WINDOW, 0.1),
            ("token_type", 2, 0.1),
        )
    }
    square = ("self.query", "self.key", "self.value", "output.dense")
    layer = {f"attention.{name}": (HIDDEN, HIDDEN) for name in square}
    layer |= {"intermediate.dense": (WIDTH, HIDDEN), "output.dense": (HIDDEN, WIDTH)}
    layer |= {"attention.output.LayerNorm": (HIDDEN,), "output.LayerNorm": (HIDDEN,)}
    modules = {f"encoder.layer.{n}.{k}": shape for n in range(LAYERS) for k, shape in layer.items()}
    for name, shape in (modules | {"embeddings.LayerNorm": (HIDDEN,)}).items():
        is_norm = len(shape) == 1
        tensors[f"{name}.weight"] = rng.normal(is_norm, 0.1, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.03, shape[0])
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def write(folder, seed=0, config=None):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    (folder / "tokenizer.json").write_text(tokenizer_json(), "utf-8")
    save_file(random_tensors(seed), folder / "model.safetensors")
    return folder


def set_modules(folder, pooling, more=()):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *more]
    listed = [{"path": p, "type": f"sentence_transformers.models.{kind}"} for p, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
