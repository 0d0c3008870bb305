"""The serving process: its socket, its signals and uvicorn."""

import gc
import logging
import math
import os
import signal
import socket
from types import FrameType

import uvicorn

import engine
from service.core import Service
from service.errors import CannotStart
from service.http.app import create_app
from service.http.connection import Connection
from service.monitoring.logs import configure_logging
from service.settings import Settings
from service.storage.bucket import BucketMisconfigured
from service.storage.privacy import make_private, with_stored_keys

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, url: str) -> None:
        super().__init__(config)
        self._service = service
        self._url = url

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        engine.import_libraries()
        await super().startup(sockets)
        gc.freeze()  # Or every full collection walks all the modules, in the middle of some request.
        log.info("serving on %s", self._url)
        print(f"Narrowcast is serving on {self._url}", flush=True)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.start_failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's, this lets a server that has drained exit with status 0.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True
        self._service.begin_draining()


def serve(settings: Settings) -> None:
    json_log = configure_logging(settings.log_level)
    # Requests are tokenized side by side already, and the library's own threads would take the runs' cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    listener, url = _listen(settings)
    if warning := settings.memory_warning():
        log.warning("%s", warning)
    try:
        make_private(settings)
        service = Service(with_stored_keys(settings))
    except OSError as error:
        raise CannotStart(f"cannot use {error.filename or settings.data_dir}: {error.strerror}.") from None
    except BucketMisconfigured as error:
        raise CannotStart(str(error)) from None
    config = uvicorn.Config(
        create_app(service, json_log if log.isEnabledFor(logging.INFO) else None),
        http=Connection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=settings.keep_alive_seconds,
        timeout_lame_duck=settings.shutdown_delay_seconds,
        timeout_graceful_shutdown=math.ceil(settings.drain_timeout_seconds),
    )
    _Server(config, service, url).run([listener])
    if service.start_failure:
        raise CannotStart(service.start_failure)
    if stuck := service.pool.stuck_ids(0):
        log.error("exiting although a run of network %s has not stopped", stuck[0])
        json_log.close()
        os._exit(1)  # Python would wait for the run's thread.


def _listen(settings: Settings) -> tuple[socket.socket, str]:
    is_ipv6 = ":" in settings.host
    try:
        listener = socket.create_server(
            (settings.host, settings.port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=settings.host == "::",
        )
    except OSError as error:
        raise CannotStart(f"cannot listen: {error.strerror}. Choose another --host or --port.") from None
    host = f"[{settings.host}]" if is_ipv6 else settings.host
    return listener, f"http://{host}:{listener.getsockname()[1]}"
