"""Time cmfjax and its peers side by side.

    make bench ARGS="--only prefill decoding"

`gates` runs only with `--taught`, and `learning` only with `--examples`.
"""

import argparse
import tempfile
from pathlib import Path

from cmfjax.cli.allocator import keep_freed_memory
from tools.support.servers import PEERS

from .table import HEADER

SECTIONS = ("prefill", "decoding", "first_token", "gates", "learning")
LORA = ((30, 1e-3), (30, 2e-3))
NEEDS = {"gates": "taught", "learning": "examples"}


def lora_setting(text):
    layers, rate = text.split(",")
    return int(layers), float(rate)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=PEERS, help="where `make` installed them")
    parser.add_argument("--taught", type=Path, help="a .cmf file with an active skill")
    parser.add_argument("--general-gate", type=Path, help="prompts that it was not fitted on")
    parser.add_argument("--gate-prompts", type=int, default=1000)
    parser.add_argument(
        "--gate-patience", type=float, metavar="N", help="stop cortiq at N times cmfjax's time"
    )
    parser.add_argument("--examples", type=Path, nargs=2, metavar=("TRAIN", "HELD_OUT"))
    parser.add_argument(
        "--lora", type=lora_setting, nargs="+", default=LORA, metavar="LAYERS,LEARNING_RATE"
    )
    args = parser.parse_args()
    lacking = [name for name, flag in NEEDS.items() if not getattr(args, flag)]
    if args.only == SECTIONS:
        args.only = [name for name in SECTIONS if name not in lacking]
    for name in set(lacking) & set(args.only):
        parser.error(f"{name} needs --{NEEDS[name]}")
    return args


def main():
    args = parse_arguments()
    # As the command line does. PyTorch runs in this process, and gains from it too.
    keep_freed_memory()
    import torch
    import transformers

    from tools.support.timing import describe_machine

    from . import forward, gates, learning, startup
    from .programs import Bench

    work = [forward.prefill, forward.decoding, startup.first_token, gates.gates, learning.learning]
    print(describe_machine(torch, transformers), *HEADER, sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for section in (section for section in work if section.__name__ in args.only):
            for row in section(bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
