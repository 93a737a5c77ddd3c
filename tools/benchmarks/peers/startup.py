"""From starting a process to its first token, with every cache warm."""

import sys
from functools import partial

import transformers

from tools.support.timing import best_seconds

from .programs import output_of
from .table import Row

PROMPT = "Who wrote Hamlet?"
SCRIPT = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[3])
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": sys.argv[2]}], add_generation_prompt=True, return_tensors="pt"
)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1]))
"""


def first_token(bench):
    file, model = bench.args.taught or bench.cmf_file("auto"), bench.args.model
    ours = [sys.executable, "-m", "cmfjax", "run", file, "-p", PROMPT, "-n", 1, "--greedy"]
    # The timed runs are offline, so the peer's files must be in its cache.
    transformers.AutoTokenizer.from_pretrained(model)
    transformers.AutoModelForCausalLM.from_pretrained(model)
    theirs = partial(output_of, sys.executable, "-c", SCRIPT, model, PROMPT, HF_HUB_OFFLINE="1")
    runs = {
        "ours": partial(output_of, *ours),
        "transformers bf16": partial(theirs, "bfloat16"),
        "transformers f32": partial(theirs, "float32"),
    }
    seconds = best_seconds(runs, bench.args.rounds)
    yield Row("`run`, first token", seconds.pop("ours"), seconds, "s")
