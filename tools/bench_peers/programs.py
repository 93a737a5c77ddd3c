"""One model, in the form that each program reads."""

import json
import os
import subprocess
from functools import cached_property

import gguf
import numpy as np
import torch
import transformers

from cmfjax import cmf
from cmfjax.model import convert, load

THREADS = len(os.sched_getaffinity(0))
_GGUF_TYPES = {"f32": gguf.GGMLQuantizationType.F32, "q8": gguf.GGMLQuantizationType.Q8_0}


def output_of(*command, allowed=(0,), timeout=None, **variables):
    words, environment = list(map(str, command)), os.environ | variables
    finished = subprocess.run(
        words, capture_output=True, text=True, env=environment, timeout=timeout
    )
    if finished.returncode not in allowed:
        raise SystemExit(f"{command[0]} failed:\n{finished.stderr[-2000:]}")
    return finished.stdout


class Bench:
    def __init__(self, args, folder):
        self.args, self.folder = args, folder

    def cmf_file(self, quant):
        if not (path := self.folder / f"{quant}.cmf").exists():
            convert(self.args.model, path, quant)
        return path

    @cached_property
    def ours(self):
        return load(self.cmf_file("auto"), frame="classic")

    @cached_property
    def transformers(self):
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(self.args.model, dtype=torch.float32)

    def cortiq(self, *arguments, timeout=None):
        program = self.args.peers / "bin" / "cortiq"
        settings = {"CMF_GPU": "0", "CMF_THREADS": str(THREADS)}
        return output_of(program, *arguments, timeout=timeout, **settings)

    def cortiq_rates(self, prompt_tokens, new_tokens):
        """Its own benchmark, on float32 weights."""
        flags = ["--ctx", prompt_tokens, "--tokens", new_tokens, "--core", "--ignore-eos", "--json"]
        printed = self.cortiq("bench", self.cmf_file("f32"), *flags)
        return json.loads(printed[printed.index("{") :])

    def llama_rate(self, quant, prompt_tokens, new_tokens):
        """The best round of its own benchmark, in tokens a second."""
        if not (path := self.folder / f"{quant}.gguf").exists():
            _write_gguf(cmf.open(self.cmf_file("f32")), self.ours.config, path, _GGUF_TYPES[quant])
        flags = ["-p", prompt_tokens, "-n", new_tokens, "-t", THREADS, "-r", self.args.rounds]
        program = self.args.peers / "llama" / "bin" / "llama-bench"
        results = json.loads(output_of(program, "-m", path, *flags, "-o", "json"))
        return max(rate for result in results for rate in result["samples_ts"])


def _write_gguf(file, config, path, kind):
    """For timing only: it has no tokenizer, and its RoPE pairs are not reordered."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.layers)
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_vocab_size(config.vocab)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name in file.tensors:
        values, renamed = np.asarray(file.dequantize(name)), names.get_name(name, (".weight",))
        stored = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
