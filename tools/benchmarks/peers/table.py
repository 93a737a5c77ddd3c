"""The table of results."""

from dataclasses import dataclass

HEADER = ("| Work | cmfjax | Peers | Ratio to the best |", "| --- | --- | --- | --- |")


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    peers: dict[str, float]
    unit: str = "tokens/s"
    peers_stopped: bool = False
    """They had not finished, so their times and the ratio are lower bounds."""
    setting: str = ""

    def __str__(self):
        rates = self.unit != "s"
        values = self.peers.values()
        ratio = self.ours / max(values) if rates else min(values) / self.ours
        over = "over " if self.peers_stopped else ""
        peers = ", ".join(f"{name} {over}{_rounded(value)}" for name, value in self.peers.items())
        ours = f"{_rounded(self.ours)} {self.unit}" + f" in {self.setting}" * bool(self.setting)
        cells = [self.work, ours, peers, f"{over}{ratio:.2f}"]
        return "| " + " | ".join(cells) + " |"


def _rounded(value):
    return f"{value:.0f}" if value >= 20 else f"{value:.1f}"
