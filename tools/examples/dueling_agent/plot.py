"""Learning curves, as a picture."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cmfjax._io.files import publish


def plot_curves(records, path):
    """A panel for each environment, and in it a line for each run."""
    names = list(dict.fromkeys(record["config"]["environment"] for record in records))
    figure = Figure(figsize=(5.5 * len(names), 3.8), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        runs = [record for record in records if record["config"]["environment"] == name]
        for run in runs:
            config, curve = run["config"], run["curve"]
            label = f"seed {config['seed']}" + (", protected" if config["protected_states"] else "")
            axes.plot([p["steps"] for p in curve], [p["return"] for p in curve], ".-", label=label)
        if "result" in runs[0]:
            axes.axhline(runs[0]["result"]["random_return"], c="grey", ls=":", label="random")
        axes.set(title=name, xlabel="environment steps", ylabel="mean greedy return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    with publish(path) as stream:
        figure.savefig(stream, format="png", dpi=110)
