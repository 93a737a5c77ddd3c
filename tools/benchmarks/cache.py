"""What a second skill on the same backbone is spared: each cached job, cold and then warm.

python -m tools.benchmarks.cache base.cmf GENERAL GENERAL_GATE
"""

import argparse
import hashlib
import tempfile
from pathlib import Path

from cmfjax.cli.allocator import keep_freed_memory
from cmfjax.data import read_prompts
from cmfjax.gates.checks.digests import ReferenceDigests
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.gates.gate import gate_lanes
from cmfjax.teach import TeachConfig
from cmfjax.teach.examples import ordinary_prompts
from cmfjax.teach.preflight.costs import AGREEMENT_PROMPTS
from cmfjax.teach.reply_cache import ReplyCache
from tools.support.timing import describe_machine, seconds_by_round


def cached_jobs(lanes, gate, folder):
    backbone, digest = lanes.lane(), backbone_digest(lanes.file)

    def replies():
        prompts = ordinary_prompts(backbone, gate, AGREEMENT_PROMPTS, TeachConfig.reply_tokens)
        ReplyCache(folder, digest).generate(backbone, prompts, TeachConfig.reply_tokens)

    def digests():
        prompts, tokens = [row.request for row in gate], TeachConfig.identity_tokens
        jobs = map(lanes.job, prompts, lanes.decide(prompts, "backbone"))
        store = ReferenceDigests(folder, lanes, [job.for_logits(tokens) for job in jobs], None)
        if len(store.recall()) < len(prompts):
            found = lanes.logits(prompts, lanes.decide(prompts, "backbone"), tokens)
            store.keep({row: hashlib.sha256(logits.data).digest() for row, logits in found})

    return {"Replies": replies, "G2's reference": digests}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("prompts", type=Path, help="general gate prompts")
    args = parser.parse_args()
    keep_freed_memory()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        jobs = cached_jobs(gate_lanes(args.model), read_prompts(args.prompts), Path(folder))
        for name, (cold, warm) in seconds_by_round(jobs, 2).items():
            print(f"{name}: {cold:.1f} s, then {warm:.2f} s")


if __name__ == "__main__":
    main()
