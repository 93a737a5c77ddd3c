"""The HTTP routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

import prometheus_client as prometheus
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cmfjax._io.files import Json
from cmfjax.cmf.versions import current_id
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.routing import Decision, Lanes, Reply
from cmfjax.routing.labelling import label_of, label_skills
from cmfjax.server import protocol, responses
from cmfjax.server.dispatcher import BusyError, Dispatcher
from cmfjax.server.sequences import Delta, Event, Order

_CLIENT_LEFT, _LABELS_A_TURN = 499, 8


def create_app(
    dispatcher: Dispatcher, name: str, api_key: str | None, max_body_bytes: int
) -> Starlette:
    """`name` is the model that routes by itself. Those that pin a lane are `name:LANE`."""
    api = _Api(dispatcher, name, api_key, max_body_bytes)

    def post(
        path: str, body: type[protocol.Body], writer: type[responses.CompletionWriter] | None
    ) -> Route:
        return Route(path, partial(api.answer, body, writer), methods=["POST"])

    routes = [
        post("/v1/chat/completions", protocol.ChatBody, responses.ChatWriter),
        post("/v1/completions", protocol.CompletionBody, responses.CompletionWriter),
        post("/v1/route", protocol.RouteBody, None),
        Route("/v1/classify", api.classify, methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/healthz", api.health),
        Route("/metrics", api.metrics),
    ]
    known = (HTTPException, CmfjaxError, ValidationError, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(known, api.refuse))


def _error(error: Exception) -> tuple[int, Json]:
    status, message, parameter = 500, "the request failed; see the server's log", None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ValidationError):
        first = error.errors()[0]
        parameter = str(first["loc"][0]) if first["loc"] else None
        cause = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        status, message = 400, f"{parameter or 'the body'}: {cause}"
    elif isinstance(error, CmfjaxError):
        status, message = 429 if isinstance(error, BusyError) else 400, str(error)
    elif isinstance(error, ClientDisconnect):
        status, message = _CLIENT_LEFT, "the client left"
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": parameter, "code": None}}


class _Events(StreamingResponse):
    """Server-sent events. However the response ends, its request frees its slot."""

    def __init__(self, chunks: AsyncIterator[Json], order: Order) -> None:
        async def lines() -> AsyncIterator[str]:
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
            yield "data: [DONE]\n\n"

        super().__init__(
            lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._order = order

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._order.cancelled.set()


class _Api:
    def __init__(
        self, dispatcher: Dispatcher, name: str, api_key: str | None, max_body_bytes: int
    ) -> None:
        self.dispatcher, self.name, self._key, self._max_body = (
            dispatcher,
            name,
            api_key,
            max_body_bytes,
        )
        self._registry = registry = prometheus.CollectorRegistry()
        counter = partial(prometheus.Counter, namespace="cmfjax", registry=registry)
        self._replies = counter("replies", "Finished replies.", ["target", "finish_reason"])
        self._tokens = counter("tokens", "Tokens of finished replies.", ["kind"])
        self._refusals = counter("errors", "Error responses.", ["status"])
        self._seconds = prometheus.Histogram(
            "cmfjax_reply_seconds", "Time to a whole reply.", registry=registry
        )
        in_flight = prometheus.Gauge(
            "cmfjax_requests_in_flight", "Queued or running.", registry=registry
        )
        in_flight.set_function(lambda: dispatcher.in_flight)

    async def refuse(self, request: Request, error: Exception) -> Response:
        status, body = _error(error)
        self._refusals.labels(status).inc()
        return Response(json.dumps(body), status, media_type="application/json")

    async def health(self, request: Request) -> Response:
        warning = "; ".join(self.dispatcher.served.warnings)
        return JSONResponse({"status": "ok"} | ({"warning": warning} if warning else {}))

    async def models(self, request: Request) -> Response:
        self._authorise(request)
        listed = [
            {"id": n, "object": "model", "created": 0, "owned_by": "cmfjax"} for n in self._routes()
        ]
        return JSONResponse({"object": "list", "data": listed})

    async def metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(
            prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST
        )

    async def answer(
        self,
        shape: type[protocol.Body],
        writing: type[responses.CompletionWriter] | None,
        request: Request,
    ) -> Response:
        self._authorise(request)
        body = shape.model_validate_json(await self._read(request))
        model = body.model or self.name
        order, receive = self._submit(body, self._route_of(model))
        leaving = asyncio.ensure_future(_until_gone(request, order))
        try:
            first = await receive()
            if writing is None:
                assert isinstance(first, Reply)
                return JSONResponse(responses.route(first.decision))
            assert isinstance(first, Decision)
            writer, deltas = writing(model, first), []
            if body.stream:
                with_usage = bool((body.stream_options or {}).get("include_usage"))
                return _Events(_chunks(writer, receive, with_usage), order)
            while isinstance(event := await receive(), Delta):
                deltas.append(event)
            assert isinstance(event, Reply)
            return JSONResponse(writer.whole(event, deltas))
        finally:
            leaving.cancel()

    async def classify(self, request: Request) -> Response:
        self._authorise(request)
        body = protocol.ClassifyBody.model_validate_json(await self._read(request))
        while True:
            served = self.dispatcher.served
            found = await self._labels(request, body, served.lanes)
            # A skill that was replaced meanwhile would seem to have declined the rest.
            if self.dispatcher.served is served:
                return JSONResponse(
                    {"object": "list", "model": body.model or self.name, "data": found}
                )

    async def _labels(
        self, request: Request, body: protocol.ClassifyBody, lanes: Lanes
    ) -> list[Json]:
        """A few messages at a time take their turn, so a long batch stalls no other request."""
        route, found = self._route_of(body.model or self.name), list[Json]()
        skills = label_skills(lanes, body.skill if route == "auto" else route)
        if skills[0] not in lanes.policy.candidates:
            raise InputError(f"{skills[0]} is not active")
        texts = [body.input] if isinstance(body.input, str) else body.input
        while waiting := texts[len(found) :][: min(_LABELS_A_TURN, self._room())]:
            if found and await request.is_disconnected():
                raise ClientDisconnect
            asked = [self._submit(protocol.RouteBody(prompt=text), route)[1] for text in waiting]
            for text, receive in zip(waiting, asked, strict=True):
                reply = await receive()
                assert isinstance(reply, Reply)
                label = label_of(lanes.file, skills, text, reply.decision)
                found.append({"index": len(found)} | label)
        return found

    def _room(self) -> int:
        return max(self.dispatcher.max_requests - self.dispatcher.in_flight, 1)

    def _route_of(self, model: str) -> str:
        if model not in (routes := self._routes()):
            raise HTTPException(
                404, f"there is no model {model[:80]!r}; choose {', '.join(routes)}"
            )
        return routes[model]

    def _submit(
        self, body: protocol.Body, route: str
    ) -> tuple[Order, Callable[[], Awaitable[Event]]]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop, start = asyncio.get_running_loop(), time.monotonic()

        def emit(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def receive() -> Event:
            if isinstance(event := await events.get(), Exception):
                raise event
            if isinstance(event, Reply) and order.max_tokens != 0:
                self._replies.labels(event.decision.target, event.finish_reason).inc()
                self._tokens.labels("prompt").inc(event.prompt_tokens)
                self._tokens.labels("completion").inc(event.completion_tokens)
                self._seconds.observe(time.monotonic() - start)
            return event

        order = body.to_order(emit, route)
        self.dispatcher.submit(order)
        return order, receive

    def _routes(self) -> dict[str, str]:
        served = self.dispatcher.served.lanes
        file, active = served.file, served.policy.candidates
        lanes = ("backbone", *(name for name in file.skills if current_id(file, name) in active))
        return {self.name: "auto"} | {f"{self.name}:{lane}": lane for lane in lanes}

    def _authorise(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self._key and not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
            raise HTTPException(401, "the API key is missing or wrong")

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body:
                raise HTTPException(413, f"the body is larger than {self._max_body} bytes")
        return bytes(body)


async def _until_gone(request: Request, order: Order) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    order.cancelled.set()
    order.emit(ClientDisconnect())


async def _chunks(
    writer: responses.CompletionWriter, receive: Callable[[], Awaitable[Event]], with_usage: bool
) -> AsyncIterator[Json]:
    yield writer.opening()
    try:
        while isinstance(event := await receive(), Delta):
            yield writer.chunk(event)
    except Exception as error:  # the status has been sent, so the error goes into the stream
        yield _error(error)[1]
        return
    assert isinstance(event, Reply)
    yield writer.closing(event)
    if with_usage:
        yield writer.usage_chunk(event)
