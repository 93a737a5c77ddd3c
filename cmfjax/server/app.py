"""The HTTP routes."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import prometheus_client as prometheus
from pydantic import TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cmfjax._io.files import Json, finite_json
from cmfjax.cmf.versions import current_id, first_version
from cmfjax.data.messages import check_nesting
from cmfjax.data.traffic import Feedback
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.routing import Decision, Lanes, Reply
from cmfjax.routing.labelling import label_of, label_skills
from cmfjax.server import protocol, responses, writers
from cmfjax.server.access import Access
from cmfjax.server.answering import Answering, Services
from cmfjax.server.errors import error_of
from cmfjax.server.traffic import Entry

_LABELS_A_TURN, _BODY_SECONDS, _OBJECT = 8, 15, TypeAdapter(Json)
Result = TypeVar("Result")


def create_app(services: Services, name: str, access: Access, max_body_bytes: int) -> Starlette:
    """`name` is the model that routes by itself. Those that pin a lane are `name:LANE`."""
    api = _Api(services, name, access, max_body_bytes)

    def post(path: str, body: type[protocol.Body], writer: type[writers.CompletionWriter]) -> Route:
        return Route(f"/v1{path}", partial(api.answer, path, body, writer), methods=["POST"])

    routes = [
        post("/chat/completions", protocol.ChatBody, writers.ChatWriter),
        post("/responses", protocol.ChatBody, writers.ChatWriter),
        post("/completions", protocol.CompletionBody, writers.CompletionWriter),
        Route("/v1/route", api.route, methods=["POST"]),
        Route("/v1/classify", api.classify, methods=["POST"]),
        Route("/v1/feedback", api.feedback, methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/healthz", api.health),
        Route("/metrics", api.metrics),
    ]
    known = (HTTPException, CmfjaxError, ValidationError, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(known, api.refuse))


class _Events(StreamingResponse):
    """Server-sent events. However the response ends, its request is finished."""

    def __init__(self, first: Json, rest: AsyncGenerator[Json], answering: Answering) -> None:
        is_named = "sequence_number" in first

        def line(event: Json) -> str:
            return (
                f"event: {event.get('type')}\n" * is_named
                + f"data: {json.dumps(finite_json(event))}\n\n"
            )

        async def lines() -> AsyncIterator[str]:
            yield line(first)
            try:
                async for chunk in rest:
                    yield line(chunk)
            except Exception as error:  # the status has been sent, so this goes into the stream
                body = error_of(error)[1]
                yield line(body | body["error"] | {"type": "error"} if is_named else body)
            yield "" if is_named else "data: [DONE]\n\n"

        super().__init__(
            lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._rest, self._answering = rest, answering

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._answering.finish()
            await self._rest.aclose()


class _Api:
    def __init__(self, services: Services, name: str, access: Access, max_body_bytes: int) -> None:
        self._services, self.dispatcher, self.name = services, services.dispatcher, name
        self._access, self._max_body = access, max_body_bytes

    async def refuse(self, request: Request, error: Exception) -> Response:
        status, body = error_of(error)
        self._services.metrics.errors.labels(status).inc()
        return Response(json.dumps(body), status, media_type="application/json")

    async def health(self, request: Request) -> Response:
        warning = "; ".join(self.dispatcher.served.warnings)
        return JSONResponse({"status": "ok"} | ({"warning": warning} if warning else {}))

    async def models(self, request: Request) -> Response:
        self._access.check(request)
        return JSONResponse({"object": "list", "data": [*map(writers.model, self._routes())]})

    async def model(self, request: Request) -> Response:
        self._access.check(request)
        self._route_of(name := request.path_params["name"])
        return JSONResponse(writers.model(name))

    async def metrics(self, request: Request) -> Response:
        self._access.check(request)
        lanes = self.dispatcher.served.lanes
        skills = [first_version(lanes.file, name) for name in lanes.policy.candidates]
        text = self._services.metrics.text(skills)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def answer(
        self,
        path: str,
        shape: type[protocol.Body],
        writing: type[writers.CompletionWriter],
        request: Request,
    ) -> Response:
        self._access.check(request)
        data = await self._read(request)
        check_nesting(asked := _OBJECT.validate_json(data), "the body")
        sent, prefix = finite_json(asked), writing.prefix
        if is_translated := path == "/responses":
            path, sent, prefix = "/chat/completions", responses.chat_body(sent), "resp"
            data = json.dumps(sent).encode()
        model = str(sent.get("model") or self.name)
        route, entry = self._route_of(model), Entry(writers.new_id(prefix), sent)
        answering = Answering(self._services, entry)
        hands_over = route == "auto" and self._services.fallback is not None

        async def begin() -> tuple[Json, AsyncGenerator[Json]]:
            try:
                body = shape.model_validate_json(data)
                answering.submit(body, route, hands_over)
                first = await answering.receive()
            except (InputError, ValidationError) as error:
                if not hands_over:
                    raise
                cause = error_of(error)[1]["error"]["message"]
                first = Reply("", Decision(None, f"no skill can take it: {cause}"))
            if isinstance(first, Decision):
                parts = answering.own_parts(writing(entry.id, model, first), body)
            else:
                assert isinstance(first, Reply)
                parts = answering.fallback_parts(path, model, first.decision)
            parts = responses.translated(parts, asked) if is_translated else parts
            return await anext(parts), parts

        with ExitStack() as ending:
            ending.callback(answering.finish)
            first, rest = await _unless_gone(request, begin())
            if sent.get("stream"):
                ending.pop_all()
                return _Events(first, rest, answering)
            await rest.aclose()
            return JSONResponse(finite_json(first))

    async def route(self, request: Request) -> Response:
        self._access.check(request)
        body = protocol.RouteBody.model_validate_json(await self._read(request))
        with ExitStack() as ending:
            answering = self._ask_route(body, self._route_of(body.model or self.name), ending)
            reply = await _unless_gone(request, answering.receive())
            assert isinstance(reply, Reply)
            return JSONResponse(writers.route(reply.decision))

    async def feedback(self, request: Request) -> Response:
        self._access.check(request)
        said = Feedback.model_validate_json(await self._read(request))
        if (log := self._services.log) is None:
            raise InputError("feedback is kept in the log, so start the server with --log")
        try:
            row = await asyncio.to_thread(log.add_feedback, said)
        except CmfjaxError as error:
            raise HTTPException(503, f"the feedback was not kept: {error}") from None
        if row is None:
            raise HTTPException(404, f"the log has no reply with the id {said.id[:80]!r}")
        if row["skill"] and said.response not in (None, row["answer"]):
            self._services.metrics.corrections.labels(row["skill"]).inc()
        return JSONResponse({"object": "feedback", "id": said.id})

    async def classify(self, request: Request) -> Response:
        self._access.check(request)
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
            with ExitStack() as ending:
                asked = [
                    self._ask_route(protocol.RouteBody(prompt=t), route, ending) for t in waiting
                ]
                for text, answering in zip(waiting, asked, strict=True):
                    reply = await answering.receive()
                    assert isinstance(reply, Reply)
                    label = label_of(lanes.file, skills, text, reply.decision)
                    by = reply.decision.target if label["label"] else "backbone"
                    answering.finish(by, label["label"], "stop")
                    found.append({"index": len(found), "id": answering.entry.id} | label)
        return found

    def _ask_route(self, body: protocol.RouteBody, route: str, ending: ExitStack) -> Answering:
        entry = Entry(writers.new_id("route"), body.model_dump(exclude_none=True))
        answering = Answering(self._services, entry)
        ending.callback(answering.finish)
        answering.submit(body, route)
        return answering

    def _room(self) -> int:
        return max(self.dispatcher.max_requests - self.dispatcher.in_flight, 1)

    def _route_of(self, model: str) -> str:
        if model not in (routes := self._routes()):
            raise HTTPException(
                404, f"there is no model {model[:80]!r}; choose {', '.join(routes)}"
            )
        return routes[model]

    def _routes(self) -> dict[str, str]:
        served = self.dispatcher.served.lanes
        file, active = served.file, served.policy.candidates
        lanes = ("backbone", *(name for name in file.skills if current_id(file, name) in active))
        return {self.name: "auto"} | {f"{self.name}:{lane}": lane for lane in lanes}

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._max_body:
                        raise HTTPException(413, f"the body is larger than {self._max_body} bytes")
        except TimeoutError:
            raise HTTPException(
                408, f"the body did not arrive in {_BODY_SECONDS} seconds"
            ) from None
        return bytes(body)


async def _unless_gone(request: Request, work: Awaitable[Result]) -> Result:
    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
