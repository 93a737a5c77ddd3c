"""G2 without dumps: run both files, and keep a SHA-256 of each prompt's logits."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from cmfjax import engine
from cmfjax._io.files import Json
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.kinds import EXPERTS, kind_of
from cmfjax.data.conversations import Request
from cmfjax.engine import generation
from cmfjax.gates.checks.compare import Difference, Run, compare_runs
from cmfjax.gates.checks.digests import ReferenceDigests
from cmfjax.gates.dumps import Record, describe_run, refuse_masks, route_codes
from cmfjax.gates.gate import Gate, Trial
from cmfjax.model.inspect.tracing import first_divergence
from cmfjax.routing import Decision, Lanes
from cmfjax.trace.compare import describe_place

# Few logits are kept, so the size of any other difference costs a second run of that prompt.
_DIFFERENCES_MEASURED = 4
LONG_PROMPTS, LONG_TOKENS = 128, 32
"""That many prompts are followed for that many tokens, across pages and past many neighbours."""
_ONE_USER_PROMPTS = 8
_PROMPTS_A_COMPANION = 12


class SameLogits(Gate):
    name, title, command, per_skill = "g2", "G2 same logits", "logits-compare", False
    headline = "Base model unchanged: logits (G2)"

    def measure(self, trial: Trial) -> Json:
        """Every general prompt as a server runs it, and a few as `run -p` does."""
        general = trial.general

        def compare(indices: Sequence[int], rows: int | None) -> Json:
            prompts = [general.rows[index].request for index in indices]
            routed = [general.decisions[index] for index in indices]
            return check_identity(
                trial.reference,
                trial.candidate,
                prompts,
                routed,
                trial.identity_tokens,
                rows=rows,
                long_prompts=LONG_PROMPTS,
                progress=general.progress,
                cache=trial.cache,
            )

        on_backbone = [i for i, decision in enumerate(general.decisions) if decision.skill is None]
        many = compare(range(len(general.rows)), trial.rows)
        single = compare(on_backbone[:_ONE_USER_PROMPTS], engine.ONE_USER_ROWS)
        return many | {"single": single, "g2_pass": many["g2_pass"] and single["g2_pass"]}

    def wrote(self, report: Json) -> bool:
        return "g2_pass" in report

    def describe(self, report: Json) -> str:
        runs = report, report["single"]
        counts = [(run["b_backbone_bit_identical"], run["b_backbone_records"]) for run in runs]
        batched, single = (f"{same} of {total}" for same, total in counts)
        text = (
            f"{batched} backbone-routed prompts are bit-identical over {report['tokens']} "
            "generated tokens"
        )
        if long := report.get("long"):
            text += f" ({long['prompts']} over {long['tokens']})"
        text += f", and {single} run singly"
        if taken := report["b_key_first_records"]:
            text += f"; key_first took {taken}"
        if found := runs[0]["first_divergence"] or runs[1]["first_divergence"]:
            return f"{text}; the first differing prompt diverges at {describe_place(found)}"
        if any(same < total for same, total in counts):
            text += "; traced again, the first differing prompt agrees, "
            text += "so its bits depend on its neighbours or on the run"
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
    *,
    rows: int | None = None,
    long_prompts: int = 0,
    progress: Progress = silent,
    cache: Path | None = None,
) -> Json:
    """`logits-compare` of `reference`, pinned to its backbone, and `candidate` as it routes.

    The candidate's prompts run among rows of its skills, and the reference's in the opposite order
    with none. So whatever leaks between rows, adapter slots or pages differs between the two.
    The `max_abs_diff` figures cover the first few differing prompts of each route.
    """
    sides = [(reference, reference.decide(prompts, "backbone")), (candidate, decisions)]
    for lanes, _ in sides:
        refuse_masks(lanes.file)
    short = [
        [lanes.job(*p).for_logits(tokens) for p in zip(prompts, routed, strict=True)]
        for lanes, routed in sides
    ]
    long_tokens, every = max(tokens, LONG_TOKENS), range(len(prompts))
    room = candidate.config.max_positions - long_tokens
    roomy = [i for i in every if decisions[i].skill is None and len(short[0][i].ids) < room]
    long = {*roomy[:: max(len(roomy) // max(long_prompts, 1), 1)][:long_prompts]}
    requests = [
        [replace(r, max_tokens=long_tokens + 1) if i in long else r for i, r in enumerate(side)]
        for side in short
    ]
    expected_to_differ = [i for i, decision in enumerate(decisions) if decision.skill is not None]
    kept: dict[int, list[np.ndarray]] = {i: [] for i in expected_to_differ[:_DIFFERENCES_MEASURED]}

    def run(side: int, indices: Sequence[int], name: str) -> dict[int, bytes]:
        found, asked = {}, [requests[side][index] for index in indices]
        each = _in_company(candidate, asked, rows) if side else _alone(reference, asked, rows)
        for place, logits in each:
            found[indices[place]] = hashlib.sha256(logits.data).digest()
            if indices[place] in kept:
                kept[indices[place]].append(logits)
            progress(f"Base model unchanged: the {name} file", len(found), len(indices))
        return found

    store = ReferenceDigests(cache, reference, requests[0], rows) if cache else None
    remembered, new = store.recall() if store else {}, run(1, every, "new")
    fresh = run(0, [i for i in every if i in kept or remembered.get(i) != new[i]], "earlier")
    if store:
        store.keep(fresh)
    digests, runs = (remembered | fresh, new), []
    for lanes, routed in sides:
        codes, vocab = route_codes(lanes.file, routed), lanes.config.vocab
        records = [Record(i, codes[i], (requests[0][i].max_tokens, vocab)) for i in every]
        runs.append(Run(lanes.file.path.name, records, describe_run(lanes, routed, rows)))
    measured: list[int] = []

    def difference(_: Record, record: Record) -> Difference:
        index = record.index
        if digests[0][index] == digests[1][index]:
            return Difference(True, 0.0)
        if measured.count(record.route) >= _DIFFERENCES_MEASURED:
            return Difference(False, 0.0)
        measured.append(record.route)
        both = kept.get(index) or [
            next(lanes.logits([prompts[index]], [routed[index]], record.shape[0] - 1, rows))[1]
            for lanes, routed in sides
        ]
        return Difference(False, Difference.between(*both).largest)

    report = compare_runs(runs[0], runs[1], difference)
    changed = [index for index in report["differing_indices"] if decisions[index].skill is None]
    located = _locate(reference, candidate, requests[0][changed[0]]) if changed else None
    return report | {
        "tokens": tokens,
        "long": {"prompts": len(long), "tokens": long_tokens},
        "beside_skills": [name for name in candidate.in_service() if name],
        "reference_remembered": len(prompts) - len(fresh),
        "frame": candidate.frame.contract,
        "first_divergence": located and located | {"prompt_index": changed[0]},
    }


def _alone(
    lanes: Lanes, requests: Sequence[engine.Request], rows: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    order = generation.tidy_order(requests)[::-1]
    return generation.logits({None: lanes.lane()}, requests, rows, order)


def _in_company(
    lanes: Lanes, requests: Sequence[engine.Request], rows: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Every few prompts run on a skill's lane first, whose pages for them must not be shared."""
    models = lanes.in_service() | {request.lane: lanes.lane(request.lane) for request in requests}
    skills, mixed, order = [name for name in models if name], [*requests], []
    in_turn = cycle(skills)
    for place, index in enumerate(generation.tidy_order(requests)):
        # The first prompt meets every skill, however few prompts there are.
        for skill in islice(in_turn, place % _PROMPTS_A_COMPANION == 0) if place else skills:
            order.append(len(mixed))
            mixed.append(replace(requests[index], lane=skill, with_logits=False))
        order.append(index)
    return generation.logits(models, mixed, rows, order)


def _locate(reference: Lanes, candidate: Lanes, request: engine.Request) -> Json | None:
    """Trace both backbones over the prompt and the reference's reply."""
    [(_, logits)] = _alone(reference, [request], None)
    ids = [*request.ids, *logits[:-1].argmax(1).tolist()]
    return first_divergence(reference.lane(), candidate.lane(), ids)
