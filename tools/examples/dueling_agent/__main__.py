"""Train the example dueling agent, or draw several runs in one picture.

    python -m tools.examples.dueling_agent train configs/dueling-cartpole.toml --out runs/cartpole
    python -m tools.examples.dueling_agent plot runs/* --out curves.png

Training prints its result as JSON, and exits 1 if the guard halted it.
"""

import argparse
import json
import sys

from cmfjax.errors import CmfjaxError

from .agent import Agent
from .config import Config
from .plot import plot_curves
from .run import read_record, train


def main(argv=None):
    parser = argparse.ArgumentParser(
        "python -m tools.examples.dueling_agent",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train", help="train, or continue the run in --out")
    training.add_argument("config", help="a TOML file")
    training.add_argument("--out", required=True, help="the run's folder")
    training.add_argument("--seed", type=int)
    training.add_argument("--rounds", type=int)
    plotting = commands.add_parser("plot", help="draw the learning curves of finished runs")
    plotting.add_argument("runs", nargs="+", help="their folders")
    plotting.add_argument("--out", required=True, help="a PNG file")
    args = parser.parse_args(argv)
    try:
        if args.command == "plot":
            plot_curves([read_record(folder) for folder in args.runs], args.out)
            return 0
        config = Config.load(args.config, seed=args.seed, rounds=args.rounds)
        result = train(Agent(config), config, args.out)["result"]
    except CmfjaxError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(result))
    return 1 if result["halted"] else 0


if __name__ == "__main__":
    sys.exit(main())
