"""Gate results in words: what each showed, the claim that follows, and what to try next."""

from cmfjax.files import Json
from cmfjax.gates.activation import passed
from cmfjax.trace.compare import describe_place

_ADVICE = {
    "g1": "The backbone's bytes changed in the work folder. Check the disk, and run again.",
    "g2": "Check that some general prompts reach the backbone. If logits differ on a GPU, set "
    "XLA_FLAGS=--xla_gpu_deterministic_ops=true.",
    "g3_false_accepts": "Read the misrouted prompts. If they belong to the skill's topic, take "
    "them out of the general sets (--exclude-general does so for built-in ones). If not, add "
    "prompts like them to --general, and gate on new prompts.",
    "g3_recall": "Add examples worded like the missed prompts, and check that the general prompts "
    "hold none of the skill's own.",
    "quality": "Train for more --steps or add examples. If answers can be right in several "
    "wordings, pass --metric loss.",
}
GUARD_ADVICE = (
    "Lower --learning-rate. If retention was the cause, raise retention_weight instead, or widen "
    "retention_bound."
)


def metric_label(quality: Json) -> str:
    return quality["metric"].replace("exact_match", "exact match").removeprefix("custom:")


def interval(score: Json) -> str:
    key = "rate" if "rate" in score else "mean"
    if score["lower95"] is None:
        return f"{score[key]}"
    return f"{score[key]:.3f} ({score['lower95']:.3f} to {score['upper95']:.3f})"


def _identical(g2: Json) -> str:
    return f"{g2['b_backbone_bit_identical']} of {g2['b_backbone_records']}"


def _divergence(g2: Json) -> str:
    if found := g2["first_divergence"] or g2["single"]["first_divergence"]:
        return f"; the first differing prompt diverges at {describe_place(found)}"
    if any(
        run["b_backbone_bit_identical"] < run["b_backbone_records"] for run in (g2, g2["single"])
    ):
        return "; traced again, the first differing prompt agrees, so the backend is not repeatable"
    return ""


def _recall(report: Json) -> str:
    low, high = report["in_scope_recall_interval"]
    rate = f"{report['in_scope_recall']:.3f} ({low:.3f} to {high:.3f})"
    needed = report["gate"]["threshold"]
    return f"{report['accepted']} of {report['n']} reach the skill: {rate}; needs {needed}"


def verdicts(gates: Json, earlier_skills: Json) -> list[Json]:
    g1, g2, general, quality = (gates[key] for key in ("g1", "g2", "g3_false_accepts", "quality"))
    lines = {
        "g1": (
            "G1 same bytes",
            f"{g1['len_f0'] - 128:,} bytes of the earlier file are unchanged"
            if g1["pass"]
            else f"the earlier file changed (first at byte {g1['prefix_first_diff']})",
        ),
        "g2": (
            "G2 same logits",
            f"{_identical(g2)} backbone-routed prompts "
            f"are bit-identical over {g2['tokens']} generated tokens, and "
            f"{_identical(g2['single'])} run singly" + _divergence(g2),
        ),
        "g3_false_accepts": (
            "G3 false accepts",
            f"{general['errors']} of {general['n']} general prompts are diverted: upper bound "
            f"{general['error_upper95']:.4f}; limit {general['gate']['threshold']}",
        ),
        "g3_recall": ("G3 recall", _recall(gates["g3_recall"])),
        "quality": (
            "Quality",
            f"{metric_label(quality)} {interval(quality['skill'])}; "
            f"backbone {interval(quality['backbone'])}",
        ),
    }
    rows = [(name, *lines[name], report) for name, report in gates.items()]
    rows += [
        ("g3_recall", f"G3 recall of {name}", _recall(r), r) for name, r in earlier_skills.items()
    ]
    return [
        {
            "gate": title,
            "pass": passed(report),
            "evidence": text,
            "advice": None if passed(report) else _ADVICE[name],
        }
        for name, title, text, report in rows
    ]


def claim(gates: Json, near_misses: Json | None) -> str:
    """All that the gates show, and no more."""
    if not (passed(gates["g1"]) and passed(gates["g2"])):
        return "No claim is made: the backbone was not shown to be unchanged."
    general, neighbours = gates["g3_false_accepts"], ", and were not measured"
    if near_misses:
        neighbours = (
            f": {near_misses['count']} of {near_misses['n']} near misses were diverted, "
            f"with an upper bound of {near_misses['upper95']:.1%}"
        )
    return (
        f"A request routed to the backbone gets bit-identical logits, and {general['errors']} of "
        f"{general['n']} general prompts were diverted to a skill, with an upper bound of "
        f"{general['error_upper95']:.2%} (95%) that holds for traffic like those prompts. "
        f"Neighbouring topics are the weak spot{neighbours}."
    )
