"""The counters of `/metrics`."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import prometheus_client as prometheus

from cmfjax.routing import Reply

_SHARES = {
    "local": "Of all routed requests, the share that this skill answered.",
    "declined": "Of all routed requests, the share that was nearest to this skill and not taken.",
}


class Metrics:
    """A skill has one name here, whichever version answers."""

    def __init__(self, in_flight: Callable[[], float]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        counter = partial(prometheus.Counter, namespace="cmfjax", registry=registry)
        gauge = partial(prometheus.Gauge, namespace="cmfjax", registry=registry)
        self._replies = counter("replies", "Finished replies.", ["target", "finish_reason"])
        self._tokens = counter("tokens", "Tokens of finished replies.", ["kind"])
        self.errors = counter("errors", "Error responses.", ["status"])
        self.corrections = counter("skill_corrections", "Corrected replies.", ["skill"])
        self._requests = counter("skill_requests", "Routed requests.", ["skill", "outcome"])
        self._shares = {
            n: gauge(f"skill_{n}_share", text, ["skill"]) for n, text in _SHARES.items()
        }
        self._routed = Counter[tuple[str | None, str]]()
        self._seconds = prometheus.Histogram(
            "cmfjax_reply_seconds", "Time to a whole reply.", registry=registry
        )
        gauge("requests_in_flight", "Queued or running.").set_function(in_flight)

    def count_route(self, skill: str | None, is_taken: bool) -> None:
        outcome = "local" if is_taken else "declined"
        self._routed[skill, outcome] += 1
        if skill:
            self._requests.labels(skill, outcome).inc()

    def count_reply(self, reply: Reply, seconds: float) -> None:
        self.count_finish(reply.decision.target, reply.finish_reason)
        self._tokens.labels("prompt").inc(reply.prompt_tokens)
        self._tokens.labels("completion").inc(reply.completion_tokens)
        self._seconds.observe(seconds)

    def count_finish(self, target: str, reason: str) -> None:
        self._replies.labels(target, reason).inc()

    def text(self, skills: list[str]) -> bytes:
        for skill in skills:
            self.corrections.labels(skill)
            for outcome, share in self._shares.items():
                self._requests.labels(skill, outcome)
                share.labels(skill).set(self._routed[skill, outcome] / (self._routed.total() or 1))
        return prometheus.generate_latest(self._registry)
