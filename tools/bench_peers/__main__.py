"""Time cmfjax and its peers side by side, and write the table in docs/performance.md.

    make bench ARGS="--only prefill decoding"

`gates` runs only with `--taught FILE`.
"""

import argparse
import tempfile
from pathlib import Path

from cmfjax.cli.allocator import keep_freed_memory

from .table import HEADER, write_rows

PEERS = Path.home() / ".cache" / "cmfjax" / "peers"
PAGE = Path(__file__).resolve().parents[2] / "docs" / "performance.md"
SECTIONS = ("prefill", "decoding", "first_token", "gates")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=PEERS, help="where `make` installed them")
    parser.add_argument("--taught", type=Path, help="a .cmf file with an active skill")
    parser.add_argument("--gate-prompts", type=int, default=1000)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    if args.only == SECTIONS and not args.taught:
        args.only = [name for name in SECTIONS if name != "gates"]
    if "gates" in args.only and not args.taught:
        parser.error("gates needs --taught")
    return args


def main():
    args = parse_arguments()
    # As the command line does. PyTorch runs in this process, and gains from it too.
    keep_freed_memory()
    import torch
    import transformers

    from tools.timing import describe_machine

    from . import forward, gates, startup
    from .programs import Bench

    work = [forward.prefill, forward.decoding, startup.first_token, gates.gates]
    print(describe_machine(torch, transformers), *HEADER, sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for section in (section for section in work if section.__name__ in args.only):
            for row in section(bench):
                print(row, flush=True)
                if args.write:
                    write_rows(PAGE, [row])


if __name__ == "__main__":
    main()
