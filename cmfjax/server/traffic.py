"""An opt-in log of requests, which `audit --general` and `teach --near-miss` read as it is."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from cmfjax._io.files import explain_os_errors
from cmfjax.data.conversations import last_text
from cmfjax.routing import Decision, Lanes
from cmfjax.server.sequences import Order

_VERSION = 1


@dataclass(frozen=True)
class TrafficLog:
    path: Path
    shadow: bool = False
    """Also record where each request would go if the skills in quarantine were active."""

    def __post_init__(self) -> None:
        self._append("")

    def __call__(self, lanes: Lanes, orders: list[Order], decisions: list[Decision]) -> None:
        rows = [
            {"prompt": last_text(order.request), "src": decision.target, "version": _VERSION}
            for order, decision in zip(orders, decisions, strict=True)
        ]
        if self.shadow:
            would = lanes.with_quarantine.decide([order.request for order in orders])
            rows = [row | {"shadow_target": d.target} for row, d in zip(rows, would, strict=True)]
        self._append("".join(json.dumps(row) + "\n" for row in rows if str(row["prompt"]).strip()))

    def _append(self, text: str) -> None:
        def private(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        with explain_os_errors("write", self.path), open(self.path, "a", opener=private) as log:
            log.write(text)
