"""A quality report in plain words."""

from cmfjax._io.files import Json

BASELINES = {
    "backbone": "the backbone",
    "commonest": "the commonest answer",
    "copied_input": "the input copied",
    "other_prompt": "its answer to another prompt",
    "without_context": "ignoring the context",
    "nearest_example": "the nearest example",
    "tfidf": "TF-IDF with logistic regression",
}
_METRICS = {
    "exact_match": "exact match",
    "labels": "accuracy",
    "json": "JSON match",
    "chrf": "chrF",
}
_FAILURES = {
    "min_score": "it is below the least score of {min_score}",
    "backbone": "it does not clearly beat the backbone",
    "commonest": "it does not clearly beat always giving the commonest answer",
    "copied_input": "it does not clearly beat copying the input",
    "other_prompt": "its answers fit other prompts about as well as their own",
    "without_context": "it follows the system prompt and earlier turns too little",
    "nearest_example": "it does not clearly beat copying the nearest example's answer",
    "below_nearest": "copying the nearest example's answer is clearly better",
    "values": "too many answers have a wrong number, name or quoted string",
    "label": "{weak} missed too often",
    "tfidf": "TF-IDF with logistic regression is clearly better",
    "unfinished": "more than a tenth of its answers loop or never stop",
    "loss": "its loss is not clearly a tenth below the backbone's",
    "precision": "its precision is below the {min_precision} that was asked for",
    "previous": "it is clearly worse than the version that it replaces",
    "succession": "it is not shown to be as good as the version that it replaces",
}
_FEW_ROWS, _AGAINST_EARLIER = 30, {"previous", "succession"}


def metric_label(report: Json, key: str = "metric") -> str:
    return _METRICS.get(report[key], report[key].removeprefix("custom:"))


def central(score: Json) -> float:
    return score["rate" if "rate" in score else "mean"]


def interval(score: Json) -> str:
    if score["lower95"] is None:
        return f"{central(score)}"
    return f"{central(score):.3f} ({score['lower95']:.3f} to {score['upper95']:.3f})"


def describe(report: Json) -> str:
    chooser = "with the router choosing" if report["router_chose"] else "with the skill pinned"
    chooser = f"at {report['endpoint']['url']}" if "endpoint" in report else chooser
    others = (
        f"{BASELINES[name]} {central(score):.3f}" for name, score in report["baselines"].items()
    )
    score = f"{metric_label(report, 'answer_metric')} {interval(report['routed'])}"
    text = f"{score} {chooser}; {', '.join(others)}"
    if "valid_json" in report:
        text += f"; {report['valid_json']['rate']:.3f} of all lanes' replies are valid JSON"
    if values := report.get("values"):
        text += f"; {values['count']} of {values['n']} have the right values"
    if precision := report.get("precision"):
        text += f"; {precision['count']} of the {precision['n']} that it answers are right"
    if loss := report.get("loss"):
        text += f"; loss {loss['skill']['mean']:.3f} against {loss['backbone']['mean']:.3f}"
    weak = _weak(report.get("weak_labels", []))
    reasons = "; ".join(_FAILURES[name].format(**report, weak=weak) for name in report["failures"])
    return f"{text}. It fails because {reasons}" if reasons else text


def _weak(labels: list[Json]) -> str:
    if len(labels) == 1:
        return "the label {name!r} ({right} of {expected} right) is".format(**labels[0])
    shown = ", ".join("{name!r} ({right} of {expected})".format(**label) for label in labels[:5])
    return f"the labels {shown}{' and more' * (len(labels) > 5)} are"


def advise(report: Json) -> str:
    failures, advice = set(report["failures"]), []
    if report["kind"] == "labels" and failures - _AGAINST_EARLIER:
        advice.append("Add examples of the labels most often confused, or try --method lora.")
    elif failures - _AGAINST_EARLIER:
        if report["kind"] == "ffn_replace" and "by_label" not in report:
            advice.append(
                "Pass --method lora, or more --layers: copying from a prompt takes depth."
            )
        advice.append("Train for more --steps or --epochs, or add examples like the wrong ones.")
    if "label" in failures:
        advice.append("Add examples of the labels that it misses, or merge them into others.")
        advice.append("If general prompts ask the same, remove those, as --exclude-general does.")
    if "values" in failures:
        advice.append(
            "If a right answer may have other values, judge with --metric module:function."
        )
    if "tfidf" in failures:
        advice.append("Try another --encoder, such as a multilingual one, or --tune-encoder.")
    if "commonest" in failures and "by_label" in report:
        advice.append(
            "Check that the prompts tell the labels apart, and add rare labels' examples."
        )
    if "min_score" in failures:
        if report["answer_metric"] == "exact_match" and "by_label" not in report:
            advice.append("If answers can be right in several wordings, pass --metric chrf.")
        advice.append("If this score is enough for you, lower --min-score.")
    if report["n"] < _FEW_ROWS and failures & {"backbone", "commonest"}:
        advice.append(f"{report['n']} examples can show little; give more with --gate-examples.")
    if "precision" in failures:
        advice.append("Or lower --min-precision.")
    if "succession" in failures:
        advice.append("Read the examples that broke, and check the feedback or gather more.")
    elif "previous" in failures:
        advice.append("Read the examples that got worse. To swap anyway, pass --allow-worse.")
    return " ".join(advice)
