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
from cmfjax.errors import FormatError
from cmfjax.files import explain_os_errors
from cmfjax.gates.table import other_path_warning
from cmfjax.model.decode.paths import ForwardPath
from cmfjax.server.app import create_app
from cmfjax.server.engine import Engine
from cmfjax.server.traffic import TrafficLog
from cmfjax.server.warming import ServedLanes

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
    prefix_cache_mib: int = 256
    watch_seconds: float = 2.0


def load_warm(config: ServeConfig) -> ServedLanes:
    """Lanes of a file that verifies, each loaded and compiled."""
    file = cmf.open(config.file)
    if damage := cmf.verify(file):
        raise FormatError(damage[0])
    lanes = ServedLanes(
        file, packed=config.packed, frame=config.frame, drop_unseen=config.drop_unseen
    )
    lanes.prefix_bytes = config.prefix_cache_mib << 20
    if warning := other_path_warning(lanes, config.path):
        _log.warning("warning: %s", warning)
    lanes.warm(config.path, config.max_context)
    if config.shadow:
        lanes.with_quarantine.decide(["Hello"])
    return lanes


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
            except Exception as error:  # even no memory for a second copy must not end the watch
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
        listener.listen(server.config.backlog)
        try:
            yield lambda: server.run([listener]), server, listener.getsockname()[1]
        finally:
            stopping.set()
            engine.close()
            worker.join()
