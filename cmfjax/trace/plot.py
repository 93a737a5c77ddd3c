"""Error by layer, as a picture."""

from collections import defaultdict
from pathlib import Path

from matplotlib import colormaps
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cmfjax._io.files import Json, StrPath, publish
from cmfjax.errors import InputError


def plot_errors(report: Json, path: StrPath) -> None:
    """One line for each stage of a `diff` report. Whole-model stages follow the last layer."""
    kind = Path(path).suffix.removeprefix(".").lower() or "png"
    if kind not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot draw {path}; name a .png, .svg or .pdf file")
    after_last = 1 + max((row["layer"] or 0 for row in report["stages"]), default=0)
    lines = defaultdict(list)
    for row in report["stages"]:
        if row.get("relative_rms"):
            lines[row["stage"]].append(
                (after_last if row["layer"] is None else row["layer"], row["relative_rms"])
            )
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (stage, points) in enumerate(lines.items()):
        color = colormaps["tab20"](index % 10 * 2 + index // 10 % 2)
        axes.plot(
            *zip(*points, strict=True),
            ".-",
            color=color,
            linewidth=1,
            label=stage.replace("$", r"\$"),
        )
    axes.set(
        xlabel="layer",
        ylabel="RMS error over RMS value",
        title="" if lines else "No numeric difference",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if lines:
        axes.set_yscale("log")
        figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    with publish(path, shared=True) as stream:
        figure.savefig(stream, format=kind, dpi=110)
