"""A tiny model that says what a test wants it to."""

import json
from itertools import pairwise

import numpy as np
from tokenizers import pre_tokenizers

from cmfjax.model import convert
from tests.support import tiny

TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ '#' if messages[-1].role == 'tool' else '' }}"
    "{{ '<think>' if enable_thinking else '' }}{% endif %}{# </think> #}"
)


def write(folder, scripts, **generation):
    """`scripts` gives the pieces that follow each last token. Any other token ends the turn."""
    tokenizer = json.loads(tiny.tokenizer_json())
    vocab, spell = tokenizer["model"]["vocab"], pre_tokenizers.ByteLevel(False, use_regex=False)

    def token(piece):
        return vocab.setdefault(spell.pre_tokenize_str(piece)[0][0], len(vocab))

    chains = [[*map(token, (last, *pieces))] for last, pieces in scripts.items()]
    tensors = {
        name: np.ones_like(values) if "norm" in name else np.zeros_like(values)
        for name, values in tiny.random_tensors().items()
    }
    embedding, head = np.zeros((2, len(vocab), tiny.HIDDEN), np.float32)
    embedding[:, 0], head[tiny.CONFIG["eos_token_id"], 0] = 1, 8
    steps = (pair for chain in chains for pair in pairwise(chain))
    for place, (before, after) in enumerate(dict(steps).items(), 1):
        embedding[before, 0], embedding[before, place], head[after, place] = 0, 1, 8
    tensors |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    sizes, chat = {"vocab_size": len(vocab)}, {"chat_template": TEMPLATE}
    tiny.write_checkpoint(folder, sizes, tensors, json.dumps(tokenizer), chat)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    convert(folder, folder / "parcels.cmf")
    return folder / "parcels.cmf"
