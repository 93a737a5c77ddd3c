"""Continuous batching: one thread routes requests, and another steps every batch that holds any.

So a label or a stored answer, which routing alone gives, never waits for a step.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from cmfjax.data.conversations import Request, last_text, user_turns
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.files import Json
from cmfjax.model import Model, Sampling
from cmfjax.model.decode.paths import ForwardPath, check_prompts
from cmfjax.model.decode.prefixes import Prefiller
from cmfjax.model.decode.slots import Shape, Slots
from cmfjax.routing import Decision, Lanes, Reply
from cmfjax.server.picking import Picker
from cmfjax.server.sequences import Delta, Event, Order, Sequence
from cmfjax.server.warming import ServedLanes

_USUAL_TOKENS = 128
_log = logging.getLogger("cmfjax.server")


class BusyError(CmfjaxError):
    """The queue is full."""


@dataclass
class _Pool:
    slots: Slots
    running: dict[int, Sequence] = field(default_factory=dict)


class Engine:
    """A request keeps the lanes that routed it, so `lanes` may be swapped at any time."""

    def __init__(
        self,
        lanes: Lanes,
        path: ForwardPath = "batched",
        max_requests: int = 64,
        max_context: int = 2048,
        observe: Callable[[Lanes, list[Order], list[Decision]], object] | None = None,
    ) -> None:
        self.lanes, self.path, self._observe = lanes, path, observe
        self.max_requests, self.max_context = max_requests, max_context
        self._arrived: list[Order] = []
        self._open: set[Order] = set()
        self._waiting: list[tuple[Sequence, Prefiller | None]] = []
        self._pools: dict[tuple[Model, Shape], _Pool] = {}
        self._changed, self._closing = threading.Condition(), False

    @property
    def in_flight(self) -> int:
        return len(self._open)

    def submit(self, order: Order) -> None:
        with self._changed:
            if self.in_flight >= self.max_requests or self._closing:
                raise BusyError(f"{self.in_flight} requests are in progress; try again later")
            self._open.add(order)
            self._arrived.append(order)
            self._changed.notify_all()

    def run(self) -> None:
        """Work until `close`, and then until every request has ended."""
        router = threading.Thread(target=self._keep_routing)
        router.start()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._waiting or self._pools or (self._closing and not self._open)
                )
                if not (self._waiting or self._pools):
                    break
            self._step()
        router.join()  # outside the lock, which the router needs in order to wake

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def turn(self) -> None:
        """Route what has arrived, start what has room, and add one token to all that runs."""
        self._route_arrived()
        self._step()

    def _keep_routing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._arrived or self._closing)
                if not self._arrived:
                    return
            self._route_arrived()

    def _route_arrived(self) -> None:
        with self._changed:
            arrived, self._arrived = self._arrived, []
        by_route = defaultdict(list)
        for order in self._still_wanted(arrived):
            by_route[order.route].append(order)
        for orders in by_route.values():
            self._route(self.lanes, orders)
        with self._changed:
            self._changed.notify_all()

    def _step(self) -> None:
        self._start_waiting()
        for key, pool in [*self._pools.items()]:
            wanted = self._still_wanted(sequence.order for sequence in pool.running.values())
            pool.running = {row: s for row, s in pool.running.items() if s.order in wanted}
            if pool.running:
                self._feed(
                    pool, pool.slots.step, {r: s.generated[-1] for r, s in pool.running.items()}
                )
            if not pool.running:
                del self._pools[key]

    def _still_wanted(self, orders: Iterable[Order]) -> list[Order]:
        listed = [*orders]
        self._open.difference_update(order for order in listed if order.cancelled.is_set())
        return [order for order in listed if order in self._open]

    def _end(self, order: Order, last: Event) -> None:
        if isinstance(last, Exception) and not isinstance(last, CmfjaxError):
            _log.error("a request failed", exc_info=last)
        self._open.discard(order)
        order.emit(last)

    def _route(self, lanes: Lanes, orders: list[Order]) -> None:
        try:
            for order in orders:
                self._check_length(lanes, order.request)
            decisions = lanes.decide([order.request for order in orders], orders[0].route)
        except Exception as error:
            if len(orders) == 1:
                return self._end(orders[0], error)
            # One bad request must not fail those that came with it.
            for order in orders:
                self._route(lanes, [order])
            return None
        try:
            if self._observe:
                self._observe(lanes, orders, decisions)
        except Exception as error:  # a full disk must not cost a client its reply
            _log.error("a request was not logged: %s", error)
        for order, decision in zip(orders, decisions, strict=True):
            try:
                self._prepare(lanes, order, decision)
            except Exception as error:
                self._end(order, error)
        return None

    def _check_length(self, lanes: Lanes, request: Request) -> None:
        """Before routing, which would otherwise run, and compile for, a message of any length."""
        for text in (*user_turns(request), last_text(request)):
            if (length := len(lanes.frame.encode_plain(text))) > self.max_context:
                raise InputError(
                    f"a message has {length} tokens, but the server's limit is {self.max_context}"
                )

    def _prepare(self, lanes: Lanes, order: Order, decision: Decision) -> None:
        if order.max_tokens == 0:
            return self._end(order, Reply("", decision))
        job = lanes.job(order.request, decision)
        if job.stored_answer is not None:
            if order.schema is not None:
                raise InputError(
                    f"{decision.target} gives stored answers, which cannot follow a schema"
                )
            order.emit(decision)
            order.emit(Delta(job.stored_answer, "", None))
            return self._end(order, job.reply())
        if order.raw and job.lane is None:
            job = replace(job, ids=job.frame.with_bos(job.frame.encode(str(order.request))))
        model, context = lanes.lane(job.lane), min(self.max_context, lanes.config.max_positions)
        limit = order.max_tokens or max(min(_USUAL_TOKENS, context - len(job.ids)), 1)
        check_prompts(replace(model.config, max_positions=context), [job.ids], limit)
        sampling = lanes.sampling_for(
            job.lane, Sampling(**order.sampling) if order.sampling else None
        )
        picker = Picker(model, sampling, order.seed, order.schema)
        prefiller = lanes.prefiller(model, self.path) if isinstance(lanes, ServedLanes) else None
        sequence = Sequence(order, job, model, limit, picker)
        order.emit(decision)
        with self._changed:
            self._waiting.append((sequence, prefiller))
        return None

    def _start_waiting(self) -> None:
        with self._changed:
            waiting, self._waiting = self._waiting, []
        left = []
        starting: dict[tuple[Model, Shape], dict[int, list[int]]] = defaultdict(dict)
        for sequence, prefiller in (w for w in waiting if self._still_wanted([w[0].order])):
            ids, model = sequence.job.ids, sequence.model
            key = model, Shape.of(model, len(ids), sequence.limit, self.path)
            if key not in self._pools:
                self._pools[key] = _Pool(Slots(*key, prefiller))
            pool = self._pools[key]
            if (row := min({*range(key[1].rows)} - pool.running.keys(), default=None)) is None:
                left.append((sequence, prefiller))
            else:
                pool.running[row], starting[key][row] = sequence, ids
        with self._changed:
            self._waiting[:0] = left
        for key, prompts in starting.items():
            self._feed(self._pools[key], self._pools[key].slots.start, prompts)

    def _feed(self, pool: _Pool, run: Callable[[dict], dict], inputs: dict) -> None:
        try:
            found = run(inputs)
        except Exception as error:  # the batch's cache is lost with it
            while pool.running:
                self._end(pool.running.popitem()[1].order, error)
            return
        for row, logits in found.items():
            try:
                last: Event | None = pool.running[row].advance(logits)
            except Exception as error:
                last = error
            if last is not None:
                self._end(pool.running.pop(row).order, last)


def answer_alone(engine: Engine, *orders: Order) -> None:
    """Run an engine that has no thread of its own until `orders` have ended."""
    for order in orders:
        engine.submit(order)
    while engine.in_flight:
        engine.turn()


def answer_with_schema(
    lanes: Lanes,
    requests: list[Request],
    schema: Json,
    route: str,
    max_tokens: int | None,
    sampling: Json,
    seed: int,
) -> list[Reply]:
    """`Lanes.run`, with every reply held to a JSON schema."""
    replies: dict[int, Reply] = {}

    def keep(index: int, event: Event) -> None:
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Reply):
            replies[index] = event

    orders = [
        Order(request, partial(keep, n), route, max_tokens, sampling, seed + n, schema=schema)
        for n, request in enumerate(requests)
    ]
    answer_alone(Engine(lanes, "batched", len(orders), lanes.config.max_positions), *orders)
    return [replies[n] for n in range(len(orders))]
