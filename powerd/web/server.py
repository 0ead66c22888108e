"""Listens, and serves from background threads."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import Any

from waitress import wasyncore
from waitress.server import create_server

from powerd.errors import PowerdError
from powerd.settings.root import Settings
from powerd.settings.web import HttpSettings
from powerd.web.app import create_app
from powerd.web.source import Source

_THREADS = 4
# Well below the usual limit of 1,024 open files, which the daemon's own connections share.
_MOST_CONNECTIONS = 200
_SILENT_SECONDS = 20
_LONGEST_REQUEST = 32 * 1024


@contextmanager
def serving(settings: Settings, *, demo: bool = False) -> Iterator[str]:
    """Yields the URL. With `demo`, the database holds a finished simulation. Raises PowerdError if it cannot listen."""
    source = Source.of_demo(settings) if demo else Source.of_daemon(settings)
    with _listen(settings.http or HttpSettings()) as listener:
        address, port = listener.getsockname()[:2]
        with _answering(create_app(source, on_loopback=ip_address(address).is_loopback), listener):
            yield f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"


def _listen(http: HttpSettings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(http.address.strip("[]"), http.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        place = f"{http.address[:80]} port {http.port}"
        raise PowerdError(f"cannot listen on {place}: {cause}; change http.address or http.port") from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # waitress drops clients that stop sending, but not those that stop reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENT_SECONDS)
    return listener


@contextmanager
def _answering(app: Any, listener: socket.socket) -> Iterator[None]:
    """One thread moves all bytes, so a slow client holds none of those that read the database."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    channels: dict[int, Any] = {}
    server: Any = create_server(
        app,
        channels,
        sockets=[listener],
        threads=_THREADS,
        connection_limit=_MOST_CONNECTIONS,
        channel_timeout=_SILENT_SECONDS,
        cleanup_interval=2,
        max_request_header_size=_LONGEST_REQUEST,
        max_request_body_size=_LONGEST_REQUEST,
        log_socket_errors=False,
        ident="powerd",
    )
    stopping = threading.Event()

    def move_bytes() -> None:
        while not stopping.is_set():
            wasyncore.loop(timeout=1, use_poll=True, map=channels, count=1)

    thread = threading.Thread(target=move_bytes, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        server.pull_trigger()
        thread.join()
        for channel in list(server.active_channels.values()):
            channel.handle_close()
        server.task_dispatcher.shutdown()
        server.close()
