"""One request's way to its answer, from a lane or from the fallback, and the record of it."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from cmfjax._io.files import Json
from cmfjax.cmf.versions import first_version
from cmfjax.data import traffic
from cmfjax.data.answers import with_calls
from cmfjax.data.conversations import last_text
from cmfjax.routing import Decision, Reply
from cmfjax.server import protocol, writers
from cmfjax.server.dispatcher import Dispatcher
from cmfjax.server.fallback import Fallback, answer_in
from cmfjax.server.metrics import Metrics
from cmfjax.server.sequences import Delta, Event, Routing
from cmfjax.server.traffic import Entry, TrafficLog


@dataclass(frozen=True)
class Services:
    dispatcher: Dispatcher
    metrics: Metrics
    log: TrafficLog | None = None
    fallback: Fallback | None = None


class Answering:
    """However it ends, call `finish`, which frees its slot and logs it once."""

    def __init__(self, services: Services, entry: Entry) -> None:
        self._services, self.entry, self._start = services, entry, time.monotonic()
        self._events: asyncio.Queue[Event | Routing] = asyncio.Queue()
        self._cancel = lambda: None

    def submit(self, body: protocol.Body, route: str, hands_over: bool = False) -> None:
        loop = asyncio.get_running_loop()

        def emit(event: Event | Routing) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        vocabulary = self._services.dispatcher.served.lanes.frame.vocabulary
        order = replace(
            body.to_order(emit, route, vocabulary), hands_over=hands_over, on_route=emit
        )
        self.entry.prompt, self._cancel = last_text(order.request), order.cancelled.set
        self._services.dispatcher.submit(order)

    async def receive(self) -> Decision | Delta | Reply:
        while isinstance(event := await self._events.get(), Routing):
            decision, entry = event.decision, self.entry
            own = decision.skill or decision.nearest
            entry.skill = own and first_version(event.lanes.file, own)
            entry.decision, entry.shadow_target = decision, event.shadow_target
        if isinstance(event, Exception):
            raise event
        return event

    async def own_parts(
        self, writer: writers.CompletionWriter, body: protocol.Body
    ) -> AsyncGenerator[Json]:
        deltas = []
        if body.stream:
            yield writer.opening()
        while isinstance(event := await self.receive(), Delta):
            if body.stream:
                yield writer.chunk(event)
            else:
                deltas.append(event)
        assert isinstance(event, Reply)
        self._services.metrics.count_reply(event, time.monotonic() - self._start)
        # Before the client has the end of it, and may send feedback.
        self.finish(
            event.decision.target, with_calls(event.text, event.tool_calls), event.finish_reason
        )
        yield writer.closing(event) if body.stream else writer.whole(event, deltas)
        if body.stream and (body.stream_options or {}).get("include_usage"):
            yield writer.usage_chunk(event)

    async def fallback_parts(self, path: str, model: str, why: Decision) -> AsyncGenerator[Json]:
        fallback, parts = self._services.fallback, list[Json]()
        assert fallback is not None
        route = writers.route(why) | {"target": "fallback", "model": fallback.remote.model}
        route |= dict.fromkeys(route.keys() & {"confidence", "label", "labels"})
        async with aclosing(fallback.parts(path, self.entry.request)) as arriving:
            async for part in arriving:
                parts.append(part)
                if any(
                    c.get("finish_reason") for c in part["choices"]
                ) or not self.entry.request.get("stream"):
                    answer, reason = answer_in(parts)
                    self._services.metrics.count_finish("fallback", f"{reason!s:.20}")
                    self.finish(traffic.FALLBACK, answer, reason)
                head = {"id": self.entry.id, "model": model}
                yield part | head | ({"route": route} if len(parts) == 1 else {})

    def finish(
        self, by: str | None = None, answer: str | None = None, reason: str | None = None
    ) -> None:
        self._cancel()
        entry, services = self.entry, self._services
        if entry.is_recorded or not (entry.decision or by):
            return
        entry.answered_by, entry.answer, entry.finish_reason = by, answer, reason
        entry.is_recorded = True
        if by and not (entry.decision and entry.decision.pinned):
            services.metrics.count_route(entry.skill, by not in ("backbone", traffic.FALLBACK))
        if services.log:
            services.log.add(entry)
