"""One model, in the form that each program reads."""

import json
import os
import subprocess
from functools import cached_property

import torch
import transformers

from cmfjax.model import bf16_compute, convert, export, load
from tools.support.servers import THREADS, as_type

UNQUANTISED = ("BF16", "F16", "F32")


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

    @cached_property
    def ours_by_precision(self):
        with bf16_compute():
            rounded = load(self.cmf_file("auto"), frame="classic")
        return {"bf16": rounded, "f32": self.ours}

    @cached_property
    def transformers_by_precision(self):
        rounded = transformers.AutoModelForCausalLM.from_pretrained(
            self.args.model, dtype=torch.bfloat16
        )
        return {"bf16": rounded, "f32": self.transformers}

    def cortiq(self, *arguments, timeout=None):
        program = self.args.peers / "bin" / "cortiq"
        settings = {"CMF_GPU": "0", "CMF_THREADS": str(THREADS)}
        return output_of(program, *arguments, timeout=timeout, **settings)

    def cortiq_rates(self, prompt_tokens, new_tokens):
        """Its own benchmark, on float32 weights."""
        flags = ["--ctx", prompt_tokens, "--tokens", new_tokens, "--core", "--ignore-eos", "--json"]
        printed = self.cortiq("bench", self.cmf_file("f32"), *flags)
        return json.loads(printed[printed.index("{") :])

    def best_llama_rate(self, prompt_tokens, new_tokens):
        """Its fastest unquantised type by name, with that rate."""
        rates = {kind: self.llama_rate(kind, prompt_tokens, new_tokens) for kind in UNQUANTISED}
        return {f"llama.cpp {max(rates, key=rates.get)}": max(rates.values())}

    def llama_rate(self, kind, prompt_tokens, new_tokens):
        """The best round of its own benchmark, in tokens a second."""
        if not (exported := self.folder / "gguf" / "model.gguf").exists():
            export(self.cmf_file("auto"), exported.parent, format="gguf")
        if not (path := exported.with_stem(kind)).exists():
            as_type(self.args.peers, exported, kind)
        flags = ["-p", prompt_tokens, "-n", new_tokens, "-t", THREADS, "-r", self.args.rounds]
        program = self.args.peers / "llama" / "bin" / "llama-bench"
        results = json.loads(output_of(program, "-m", path, *flags, "-o", "json"))
        return max(rate for result in results for rate in result["samples_ts"])
