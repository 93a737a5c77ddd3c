"""G2 without dumps: run both files, and keep a SHA-256 of each prompt's logits."""

import hashlib
from collections.abc import Sequence

import numpy as np

from cmfjax.data.conversations import Request
from cmfjax.files import Json
from cmfjax.gates.compare import Difference, Run, compare_runs
from cmfjax.gates.dumps import Record, describe_run, refuse_masks, route_codes
from cmfjax.model.paths import ForwardPath
from cmfjax.model.tracing import first_divergence
from cmfjax.progress import Progress, silent
from cmfjax.routing import Decision, Lanes

# Few logits are kept, so the size of any other difference costs a second run of that prompt.
_DIFFERENCES_MEASURED = 4


def check_identity(
    reference: Lanes,
    candidate: Lanes,
    prompts: Sequence[Request],
    decisions: Sequence[Decision],
    tokens: int,
    path: ForwardPath,
    progress: Progress = silent,
) -> Json:
    """`logits-compare` of `reference`, pinned to its backbone, and `candidate` as it routes.

    The `max_abs_diff` figures cover the first few differing prompts of each route.
    """
    sides = [(reference, reference.decide(prompts, "backbone")), (candidate, decisions)]
    runs: list[Run] = []
    digests: list[dict[int, bytes]] = []
    expected_to_differ = [i for i, decision in enumerate(decisions) if decision.skill is not None]
    kept: dict[int, list[np.ndarray]] = {i: [] for i in expected_to_differ[:_DIFFERENCES_MEASURED]}
    for lanes, routed in sides:
        refuse_masks(lanes.file)
        digests.append({})
        for index, logits in lanes.logits(prompts, routed, tokens, path):
            digests[-1][index] = hashlib.sha256(logits.data).digest()
            if index in kept:
                kept[index].append(logits.copy())
            progress(f"G2: comparing logits ({path})", sum(map(len, digests)), 2 * len(prompts))
        codes, shape = route_codes(lanes.file, routed), (tokens + 1, lanes.config.vocab)
        records = [Record(index, codes[index], shape) for index in digests[-1]]
        runs.append(Run(lanes.file.path.name, records, describe_run(lanes, routed, path)))
    measured: list[int] = []

    def difference(_: Record, record: Record) -> Difference:
        index = record.index
        if digests[0][index] == digests[1][index]:
            return Difference(True, 0.0)
        if measured.count(record.route) >= _DIFFERENCES_MEASURED:
            return Difference(False, 0.0)
        measured.append(record.route)
        both = kept.get(index) or [
            next(lanes.logits([prompts[index]], [routed[index]], tokens, path))[1]
            for lanes, routed in sides
        ]
        return Difference(False, Difference.between(*both).largest)

    report = compare_runs(runs[0], runs[1], difference)
    changed = [index for index in report["differing_indices"] if decisions[index].skill is None]
    located = _locate(reference, candidate, prompts[changed[0]], tokens) if changed else None
    return report | {
        "tokens": tokens,
        "first_divergence": located and located | {"prompt_index": changed[0]},
    }


def _locate(reference: Lanes, candidate: Lanes, prompt: Request, tokens: int) -> Json | None:
    """Trace both backbones over the prompt and the reference's reply."""
    [(_, logits)] = reference.logits([prompt], reference.decide([prompt], "backbone"), tokens)
    ids = reference.frame.encode_prompt(prompt) + logits[:-1].argmax(1).tolist()
    return first_divergence(reference.lane(), candidate.lane(), ids)
