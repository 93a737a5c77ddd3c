"""The report's figures, as inline SVG. No user text goes into them."""

import io

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from cmfjax._io.files import Json

_BLUE, _ORANGE, _RED = "#2b6cb0", "#dd8a1c", "#c53030"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cmfjax",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]


@rc_context(_STYLE)  # type: ignore[arg-type]
def training_figure(training: Json) -> str:
    curves = {name: np.array(values, float) for name, values in training["curves"].items()}
    steps = np.arange(1, training["steps"] + 1)
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    losses, retention, drift = figure.subplots(1, 3, sharex=True)
    losses.plot(steps, curves["task_loss"], color=_ORANGE, linewidth=1, label="examples")
    if np.nan_to_num(divergence := curves["retention_loss"]).any():
        losses.plot(steps, divergence, color=_BLUE, linewidth=1, label="KL on general replies")
    losses.set_yscale("symlog", linthresh=0.1)
    losses.set(title="Loss (nats a token)", xlabel="step", ylim=(0, None))
    losses.legend()
    titles = {
        "retention": "Retention on anchors, against the start",
        "drift": "Drift between checks (nats)",
    }
    for axes, (name, title) in zip((retention, drift), titles.items(), strict=True):
        checked, refused = np.isfinite(curves[name]), curves["reason"] > 0
        axes.plot(steps[checked], curves[name][checked], color=_BLUE, linewidth=1)
        axes.axhline(
            training["bounds"][name], color=_RED, linestyle="--", linewidth=1, label="bound"
        )
        if refused.any():
            axes.plot(steps[refused], curves[name][refused], "x", color=_RED, label="refused")
        axes.set(title=title, xlabel="step")
        axes.legend()
    return _svg(figure)


@rc_context(_STYLE)  # type: ignore[arg-type]
def calibration_figure(training: Json) -> str:
    steps, scores, losses = zip(
        *((p["step"], p["score"], p["loss"]) for p in training["calibration"]), strict=True
    )
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    titles = "Calibration examples answered exactly", "Calibration loss (nats a token)"
    for axes, values, title in zip(figure.subplots(1, 2), (scores, losses), titles, strict=True):
        axes.plot(steps, values, "o-", color=_ORANGE, linewidth=1)
        axes.axvline(training["kept_step"], color=_BLUE, linestyle="--", linewidth=1, label="kept")
        axes.set(title=title, xlabel="step", xlim=(0, None))
        axes.legend()
    return _svg(figure)


@rc_context(_STYLE)  # type: ignore[arg-type]
def coverage_figure(quality: Json) -> str:
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    axes, curve, used = figure.subplots(), quality["coverage_curve"], quality["precision"]
    axes.plot(curve["coverage"], curve["precision"], color=_ORANGE, label="by confidence alone")
    if used["n"]:
        axes.plot(used["n"] / quality["n"], used["rate"], "o", color=_BLUE, label="as it runs")
    axes.set(xlabel="coverage: the share of gate examples answered", ylabel="precision")
    axes.legend()
    return _svg(figure)


@rc_context(_STYLE)  # type: ignore[arg-type]
def router_figure(general: Json, in_scope: Json) -> str:
    scores = [
        [row["score"] for row in report["rows"] if row["score"] is not None]
        for report in (general, in_scope)
    ]
    bins = np.histogram_bin_edges([*scores[0], *scores[1]], 70).tolist()
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.hist(scores[0], bins, color=_BLUE, alpha=0.75, label="general gate prompts")
    axes.hist(scores[1], bins, color=_ORANGE, alpha=0.75, label="the skill's gate prompts")
    axes.axvline(general["margin"], color=_RED, linestyle="--", linewidth=1, label="threshold")
    axes.set(xlabel="score: the backbone's error minus the nearest skill's", ylabel="prompts")
    axes.legend()
    return _svg(figure)
