"""A server's life: load and warm up, follow the file as it changes, and drain on shutdown."""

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
from cmfjax.errors import CmfjaxError, FormatError
from cmfjax.files import explain_os_errors
from cmfjax.gates.table import other_path_warning
from cmfjax.model.decode.paths import ForwardPath
from cmfjax.routing import Lanes
from cmfjax.server.app import create_app
from cmfjax.server.engine import Engine, answer_alone
from cmfjax.server.sequences import Delta, Event, Order
from cmfjax.server.traffic import TrafficLog

_log = logging.getLogger("cmfjax.server")


@dataclass(frozen=True)
class ServeConfig:
    file: Path
    host: str = "127.0.0.1"
    port: int = 8000
    name: str | None = None
    api_key: str | None = None
    path: ForwardPath = "batched"
    packed: bool = False
    drop_unseen: bool = True
    max_requests: int = 64
    max_context: int = 2048
    max_body_bytes: int = 1 << 20
    log: Path | None = None
    shadow: bool = False
    frame: str | None = None
    watch_seconds: float = 2.0


def load_warm(config: ServeConfig) -> Lanes:
    """Lanes of a file that verifies, each loaded and compiled for a short request."""
    file = cmf.open(config.file)
    if damage := cmf.verify(file):
        raise FormatError(damage[0])
    lanes = Lanes(file, packed=config.packed, frame=config.frame, drop_unseen=config.drop_unseen)
    if warning := other_path_warning(lanes):
        _log.warning("warning: %s", warning)
    for route in ("auto", "backbone", *lanes.policy.candidates):
        _rehearse(Engine(lanes, config.path, max_context=config.max_context), route)
    return lanes


def _rehearse(engine: Engine, route: str) -> None:
    def emit(event: Event) -> None:
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Delta):
            deltas.append(event)
        if len(deltas) > 1:  # the second token has run the decoding step
            order.cancelled.set()

    deltas: list[Delta] = []
    order = Order("Hello", emit, route, top_logprobs=0)
    answer_alone(engine, order)


def _stamp(path: Path) -> object:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _watch(config: ServeConfig, engine: Engine, loaded: object, stopping: threading.Event) -> None:
    while not stopping.wait(config.watch_seconds):
        if (current := _stamp(config.file)) != loaded:
            loaded = current
            try:
                engine.lanes = load_warm(config)
                _log.warning("%s changed, and the new version now answers", config.file)
            except CmfjaxError as error:
                _log.error(
                    "%s changed, but the earlier version still answers: %s", config.file, error
                )


@contextmanager
def prepared(config: ServeConfig) -> Iterator[tuple[Callable[[], None], uvicorn.Server, int]]:
    """A function that serves until the server is told to exit, that server, and its port."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    with socket.socket(family) as listener:
        # Bound now, so that a port in use is reported before the wait. It listens once warm.
        with explain_os_errors("listen on", f"{config.host} port {config.port}"):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((config.host, config.port))
        log = TrafficLog(config.log, config.shadow) if config.log else None
        loaded, stopping = _stamp(config.file), threading.Event()
        engine = Engine(
            load_warm(config), config.path, config.max_requests, config.max_context, log
        )
        app = create_app(
            engine, config.name or config.file.stem, config.api_key, config.max_body_bytes
        )
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))
        # A reloaded file keeps the precision that the first was loaded under.
        watcher = threading.Thread(
            target=contextvars.copy_context().run,
            args=(_watch, config, engine, loaded, stopping),
            daemon=True,
        )
        worker = threading.Thread(target=engine.run)
        worker.start()
        watcher.start()
        listener.listen()
        try:
            yield lambda: server.run([listener]), server, listener.getsockname()[1]
        finally:
            stopping.set()
            engine.close()
            worker.join()
