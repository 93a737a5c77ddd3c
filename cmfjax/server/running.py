"""A server's life: load, follow the file as it changes, and drain on shutdown."""

import contextvars
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from cmfjax import cmf
from cmfjax._io.files import explain_os_errors
from cmfjax._io.remote import Remote
from cmfjax.errors import FormatError, InputError
from cmfjax.routing import Lanes
from cmfjax.server.access import Access
from cmfjax.server.answering import Services
from cmfjax.server.app import create_app
from cmfjax.server.dispatcher import Dispatcher, answer_alone
from cmfjax.server.fallback import Fallback
from cmfjax.server.metrics import Metrics
from cmfjax.server.sequences import Event, Order
from cmfjax.server.served import Served
from cmfjax.server.traffic import TrafficLog

_log = logging.getLogger("cmfjax.server")
_DRAIN_SECONDS = 20


@dataclass(frozen=True)
class ServeConfig:
    file: Path
    host: str = "127.0.0.1"
    port: int = 8000
    name: str | None = None
    api_key: str | None = None
    rows: int | None = None
    packed: bool = False
    drop_unseen: bool = False
    max_requests: int = 64
    max_context: int = 4096
    max_body_bytes: int = 1 << 20
    log: Path | None = None
    shadow: bool = False
    frame: str | None = None
    cache_mib: int | None = None
    otherwise: str | None = None
    fallback: Remote | None = None
    fallback_seconds: float = 60
    watch_seconds: float = 2.0


def load(config: ServeConfig, earlier: Served | None = None) -> Served:
    """A file that verifies, and that has answered a request, which compiles its programs.

    A file of label skills leaves its backbone until a request needs it, unless one has `earlier`.
    """
    file = cmf.open(config.file)
    if damage := cmf.verify(file):
        raise FormatError(damage[0])
    lanes = Lanes(
        file,
        packed=config.packed,
        frame=config.frame,
        drop_unseen=config.drop_unseen,
        otherwise=config.otherwise,
    )
    budget = None if config.cache_mib is None else config.cache_mib << 20
    served = Served.of(lanes, config.max_context, config.rows, budget)
    for warning in served.warnings:
        if not (earlier and warning in earlier.warnings):
            _log.warning("warning: %s", warning)
    routes = ("auto", *lanes.policy.candidates)
    orders = []
    if served.decides_by_encoder:
        texts = ["a " * (1 << size) for size in range(3, 10)]  # one for each of its shapes
        orders += [
            Order(text, _raise_faults, route, routes_only=True)
            for text in texts
            for route in routes
        ]
    if not served.only_labels or (earlier and earlier.has_generated):
        orders += [Order("Hello", _raise_faults, route, 2) for route in (*routes, "backbone")]
    answer_alone(Dispatcher(served, len(orders)), *orders)
    return served


def _raise_faults(event: Event) -> None:
    if isinstance(event, Exception) and not isinstance(event, InputError):
        raise event


def _stamp(path: Path) -> object:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _watch(
    config: ServeConfig, dispatcher: Dispatcher, loaded: object, stopping: threading.Event
) -> None:
    while not stopping.wait(config.watch_seconds):
        if (current := _stamp(config.file)) != loaded:
            loaded = current
            try:
                dispatcher.served = load(config, dispatcher.served)
                _log.warning("%s changed, and the new version now answers", config.file)
            except Exception as error:  # even no memory for a second copy must not end the watch
                _log.error(
                    "%s changed, but the earlier version still answers: %s", config.file, error
                )


@contextmanager
def prepared(config: ServeConfig) -> Iterator[tuple[Callable[[], None], uvicorn.Server, int]]:
    """A function that serves until the server is told to exit, that server, and its port."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    with socket.socket(family) as listener:
        # Bound now, so that a port in use is reported before the wait. It listens once loaded.
        with explain_os_errors("listen on", f"{config.host} port {config.port}"):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((config.host, config.port))
        log = TrafficLog(config.log) if config.log else None
        loaded, stopping = _stamp(config.file), threading.Event()
        dispatcher = Dispatcher(load(config), config.max_requests, config.shadow)
        fallback = Fallback(config.fallback, config.fallback_seconds) if config.fallback else None
        services = Services(dispatcher, Metrics(lambda: dispatcher.in_flight), log, fallback)
        access = Access(config.host, config.api_key)
        app = create_app(services, config.name or config.file.stem, access, config.max_body_bytes)
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                log_config=None,
                log_level="warning",
                access_log=False,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
        )
        # A reloaded file keeps the precision that the first was loaded under.
        watcher = threading.Thread(
            target=contextvars.copy_context().run,
            args=(_watch, config, dispatcher, loaded, stopping),
            daemon=True,
        )
        worker = threading.Thread(target=dispatcher.run)
        worker.start()
        watcher.start()
        listener.listen(server.config.backlog)
        try:
            yield lambda: server.run([listener]), server, listener.getsockname()[1]
        finally:
            stopping.set()
            dispatcher.close()
            worker.join()
