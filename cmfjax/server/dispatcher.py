"""From orders to replies: one thread routes, and another turns the engine.

So a label or a stored answer, which routing alone gives, never waits for a step.
"""

import logging
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cmfjax import engine
from cmfjax.data.conversations import Request, as_conversation, last_text, user_turns
from cmfjax.engine.generation import keys_for
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.routing import Decision, Reply
from cmfjax.server.sequences import Event, Order, Routing, Sequence
from cmfjax.server.served import Served

_log = logging.getLogger("cmfjax.server")
_MOST_CHARACTERS_A_TOKEN = 32


class BusyError(CmfjaxError):
    """The queue is full."""


class Dispatcher:
    """A request keeps the version that routed it, so `served` may be swapped at any time."""

    def __init__(self, served: Served, max_requests: int = 64, shadow: bool = False) -> None:
        self.served, self.max_requests, self._shadow = served, max_requests, shadow
        self._arrived: list[Order] = []
        self._open: set[Order] = set()
        self._routed: list[tuple[Served, engine.Request, Sequence]] = []
        self._running: dict[engine.Engine, dict[int, Sequence]] = {}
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
                    lambda: self._routed or self._running or (self._closing and not self._open)
                )
                if not (self._routed or self._running):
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
            self._route(self.served, orders)
        with self._changed:
            self._changed.notify_all()

    def _step(self) -> None:
        with self._changed:
            routed, self._routed = self._routed, []
        for served, request, sequence in routed:
            try:
                number = served.engine.submit(request)
            except Exception as error:
                self._end(sequence.order, error)
                continue
            self._running.setdefault(served.engine, {})[number] = sequence
            sequence.order.emit(sequence.job.decision)
        for own, sequences in [*self._running.items()]:
            self._turn_engine(own, sequences)
            if not sequences:
                del self._running[own]

    def _turn_engine(self, own: engine.Engine, sequences: dict[int, Sequence]) -> None:
        wanted = self._still_wanted(sequence.order for sequence in sequences.values())
        for number in [n for n, sequence in sequences.items() if sequence.order not in wanted]:
            own.cancel(number)
            del sequences[number]
        try:
            events = own.turn()
        except Exception as error:
            own.reset()
            events = [engine.Failure(number, error) for number in sequences]
        for event in (event for event in events if event.number in sequences):
            last: Event | None
            try:
                sequence = sequences[event.number]
                last = sequence.advance(event) if isinstance(event, engine.Token) else event.error
            except Exception as error:
                last = error
            if last is not None:
                own.cancel(event.number)
                self._end(sequences.pop(event.number).order, last)

    def _still_wanted(self, orders: Iterable[Order]) -> list[Order]:
        listed = [*orders]
        self._open.difference_update(order for order in listed if order.cancelled.is_set())
        return [order for order in listed if order in self._open]

    def _end(self, order: Order, last: Event) -> None:
        if isinstance(last, Exception) and not isinstance(last, CmfjaxError):
            _log.error("a request failed", exc_info=last)
        self._open.discard(order)
        order.emit(last)

    def _route(self, served: Served, orders: list[Order]) -> None:
        lanes = served.lanes
        try:
            for order in orders:
                _check_length(served, order.request)
            requests = [order.request for order in orders]
            decisions = lanes.decide(requests, orders[0].route)
            shadows = (
                lanes.with_quarantine.decide(requests) if self._shadow else [None] * len(orders)
            )
        except Exception as error:
            if len(orders) == 1:
                return self._end(orders[0], error)
            # One bad request must not fail those that came with it.
            for order in orders:
                self._route(served, [order])
            return None
        for order, decision, shadow in zip(orders, decisions, shadows, strict=True):
            try:
                decision = lanes.honoured(decision, order.demands)
                order.on_route(Routing(lanes, decision, shadow.target if shadow else None))
                self._prepare(served, order, decision)
            except Exception as error:
                self._end(order, error)
        return None

    def _prepare(self, served: Served, order: Order, decision: Decision) -> None:
        if order.routes_only or (order.hands_over and decision.skill is None):
            return self._end(order, Reply("", decision))
        is_untaken = decision.skill is None and not decision.pinned
        if not (served.lanes.otherwise if is_untaken else decision.choice):
            _check_size(served, order.request)
        job = served.lanes.job(order.request, decision, order.demands)
        if order.ids and job.stored_answer is None and (job.lane is None or order.echo):
            job = replace(job, ids=[*order.ids])
        sequence = Sequence(order, job, served.lanes.config)
        if job.stored_answer is not None:
            order.emit(decision)
            return self._end(order, sequence.stored())
        asked = served.longest - len(job.ids) if order.max_tokens is None else order.max_tokens
        request = replace(
            served.lanes.request(job, max(asked, 1), order.sampling, _key(order)),
            top_logprobs=order.top_logprobs,
            scores_prompt=order.demands.scores_prompt,
            salt=order.salt,
        )
        with self._changed:
            self._routed.append((served, request, sequence))
        return None


def _check_size(served: Served, request: Request) -> None:
    """Framing and tokenising a large request would hold up those behind it."""
    whole, limit = as_conversation(request), served.shapes.context
    size = sum(len(message.content) for message in whole.messages)
    if size > _MOST_CHARACTERS_A_TOKEN * limit:
        raise InputError(
            f"the messages have {size} characters, but the server's limit is {limit} tokens"
        )


def _check_length(served: Served, request: Request) -> None:
    """Before routing, which would otherwise run the backbone on a message of any length."""
    if served.decides_by_encoder:
        return
    _check_size(served, request)
    limit = served.shapes.context
    for text in (*user_turns(request), last_text(request)):
        if (length := len(served.lanes.frame.encode_plain(text))) > limit:
            raise InputError(f"a message has {length} tokens, but the server's limit is {limit}")


def _key(order: Order) -> tuple[int, ...]:
    """With a seed, the key that `run --seed` gives its first prompt."""
    if order.seed is None:
        return secrets.randbits(32), secrets.randbits(32)
    return tuple(keys_for(np.array(divmod(order.seed % 2**64, 2**32), np.uint32), 1)[0])


def answer_alone(dispatcher: Dispatcher, *orders: Order) -> None:
    """Run a dispatcher that has no thread of its own until `orders` have ended."""
    for order in orders:
        dispatcher.submit(order)
    while dispatcher.in_flight:
        dispatcher.turn()
