"""G2 without dumps: run both files, and keep a SHA-256 of each prompt's logits."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cmfjax.cmf.kinds import EXPERTS, kind_of
from cmfjax.data.conversations import Request
from cmfjax.files import Json
from cmfjax.gates.checks.compare import Difference, Run, compare_runs
from cmfjax.gates.checks.digests import ReferenceDigests
from cmfjax.gates.dumps import Record, describe_run, refuse_masks, route_codes
from cmfjax.gates.gate import Gate, Trial
from cmfjax.model.decode.paths import ForwardPath
from cmfjax.model.inspect.tracing import first_divergence
from cmfjax.progress import Progress, silent
from cmfjax.routing import Decision, Lanes
from cmfjax.trace.compare import describe_place

# Few logits are kept, so the size of any other difference costs a second run of that prompt.
_DIFFERENCES_MEASURED = 4
_SINGLE_PATH_PROMPTS = 8


class SameLogits(Gate):
    name, title, command, per_skill = "g2", "G2 same logits", "logits-compare", False
    headline = "Base model unchanged: logits (G2)"

    def measure(self, trial: Trial) -> Json:
        """Every general prompt in batches, and a few singly, as `run` streams them."""
        general = trial.general

        def compare(indices: Sequence[int], path: ForwardPath) -> Json:
            prompts = [general.rows[index].request for index in indices]
            routed = [general.decisions[index] for index in indices]
            sides, tokens = (trial.reference, trial.candidate), trial.identity_tokens
            return check_identity(
                *sides, prompts, routed, tokens, path, general.progress, trial.cache
            )

        on_backbone = [i for i, decision in enumerate(general.decisions) if decision.skill is None]
        batched = compare(range(len(general.rows)), "batched")
        single = compare(on_backbone[:_SINGLE_PATH_PROMPTS], "single")
        return batched | {"single": single, "g2_pass": batched["g2_pass"] and single["g2_pass"]}

    def wrote(self, report: Json) -> bool:
        return "g2_pass" in report

    def describe(self, report: Json) -> str:
        runs = report, report["single"]
        counts = [(run["b_backbone_bit_identical"], run["b_backbone_records"]) for run in runs]
        batched, single = (f"{same} of {total}" for same, total in counts)
        text = (
            f"{batched} backbone-routed prompts are bit-identical over {report['tokens']} "
            f"generated tokens, and {single} run singly"
        )
        if taken := report["b_key_first_records"]:
            text += f"; key_first took {taken}"
        if found := runs[0]["first_divergence"] or runs[1]["first_divergence"]:
            return f"{text}; the first differing prompt diverges at {describe_place(found)}"
        if any(same < total for same, total in counts):
            text += "; traced again, the first differing prompt agrees, "
            text += "so the backend is not repeatable"
        return text

    def advise(self, report: Json) -> str:
        return (
            "Check that some general prompts reach the backbone. If logits differ on a GPU, set "
            "XLA_FLAGS=--xla_gpu_deterministic_ops=true, as the command line does."
        )

    def flaw(self, report: Json, record: Json) -> str | None:
        if kind_of(record) is EXPERTS and report.get("growth_b") != "all":
            return "did not run the new experts; dump with --growth all"
        return super().flaw(report, record)


def check_identity(
    reference: Lanes,
    candidate: Lanes,
    prompts: Sequence[Request],
    decisions: Sequence[Decision],
    tokens: int,
    path: ForwardPath,
    progress: Progress = silent,
    cache: Path | None = None,
) -> Json:
    """`logits-compare` of `reference`, pinned to its backbone, and `candidate` as it routes.

    The `max_abs_diff` figures cover the first few differing prompts of each route.
    """
    sides = [(reference, reference.decide(prompts, "backbone")), (candidate, decisions)]
    for lanes, _ in sides:
        refuse_masks(lanes.file)
    expected_to_differ = [i for i, decision in enumerate(decisions) if decision.skill is not None]
    kept: dict[int, list[np.ndarray]] = {i: [] for i in expected_to_differ[:_DIFFERENCES_MEASURED]}

    def run(side: int, indices: Sequence[int], name: str) -> dict[int, bytes]:
        (lanes, routed), found = sides[side], {}
        asked = [prompts[i] for i in indices], [routed[i] for i in indices]
        for row, logits in lanes.logits(*asked, tokens, path):
            found[indices[row]] = hashlib.sha256(logits.data).digest()
            if indices[row] in kept:
                kept[indices[row]].append(logits.copy())
            progress(f"Base model unchanged: the {name} file ({path})", len(found), len(indices))
        return found

    every = range(len(prompts))
    store = ReferenceDigests(cache, reference, prompts, tokens, path) if cache else None
    remembered, new = store.recall() if store else {}, run(1, every, "new")
    fresh = run(0, [i for i in every if i in kept or remembered.get(i) != new[i]], "earlier")
    if store:
        store.keep(fresh)
    digests, runs = (remembered | fresh, new), []
    for lanes, routed in sides:
        codes, shape = route_codes(lanes.file, routed), (tokens + 1, lanes.config.vocab)
        records = [Record(index, codes[index], shape) for index in every]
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
        "reference_remembered": len(prompts) - len(fresh),
        "frame": candidate.frame.contract,
        "first_divergence": located and located | {"prompt_index": changed[0]},
    }


def _locate(reference: Lanes, candidate: Lanes, prompt: Request, tokens: int) -> Json | None:
    """Trace both backbones over the prompt and the reference's reply."""
    [(_, logits)] = reference.logits([prompt], reference.decide([prompt], "backbone"), tokens)
    ids = reference.frame.encode_prompt(prompt) + logits[:-1].argmax(1).tolist()
    return first_divergence(reference.lane(), candidate.lane(), ids)
