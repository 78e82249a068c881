"""The HTTP side of `ingest serve`: the fleet page, `/metrics` for Prometheus, and `/healthz`."""

import errno
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from mixres_ingest.console.page import Page
from mixres_shared.errors import MixresError
from mixres_shared.security import is_loopback

DEFAULT_ADDRESS = ("127.0.0.1", 9883)
_NOTHING_ELSE = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"
)


class Metrics:
    """One worker's Prometheus metrics. None is labelled by device, so their number does not grow with the fleet."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.receipts = Counter("mixres_receipts", "Receipts sent.", ["status"], registry=registry)
        self.received_bytes = Counter("mixres_received_bytes", "Payload bytes handled.", registry=registry)
        self.dropped = Counter("mixres_dropped_messages", "Messages that found the inbox full.", registry=registry)
        self.merges = Counter("mixres_merges", "Times that small files were merged.", registry=registry)
        self.commit_seconds = Histogram("mixres_commit_seconds", "Checking and committing batches.", registry=registry)
        self.inbox_bytes = Gauge("mixres_inbox_bytes", "Bytes that await handling.", registry=registry)
        self.devices = Gauge("mixres_devices_online", "Devices whose heartbeats come on time.", registry=registry)
        self.healthy = Gauge("mixres_healthy", "1 if /healthz is content.", registry=registry)
        for status in ("stored", "retry", "rejected"):
            self.receipts.labels(status)


@contextmanager
def monitor(address: str | None, metrics: Metrics, problem: Callable[[], str | None], page: Page) -> Iterator[str]:
    """Serve the page, the metrics and the health check in a thread for the length of the context, and give the URL.

    `address` is PORT or HOST:PORT. By default it is loopback, at the usual port, or at any free one if that is taken.
    """
    metrics.healthy.set_function(lambda: problem() is None)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, kind, body = HTTPStatus.NOT_FOUND, "text/plain; charset=utf-8", b"Try /, /metrics or /healthz.\n"
            path, _, query = self.path.partition("?")
            if path in ("/", "/window"):
                # It shows people's data. Checking the name stops another site from reading it through a browser here.
                if is_loopback(self.client_address[0]) and is_loopback(_host(self.headers["Host"] or "")):
                    status, text = page.render(path, dict(parse_qsl(query)))
                    kind, body = "text/html; charset=utf-8", text.encode(errors="replace")
                else:
                    status, body = HTTPStatus.FORBIDDEN, b"The fleet page is for loopback only. Use an SSH tunnel.\n"
            elif path == "/metrics":
                status, kind, body = HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(metrics.registry)
            elif path == "/healthz":
                trouble = problem()
                status, body = (
                    HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK,
                    f"{trouble or 'ok'}\n".encode(),
                )
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", _NOTHING_ELSE)
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    host, port = DEFAULT_ADDRESS if address is None else _parse(address)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            pass  # a scraper that hangs up is not worth a traceback

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        if address is not None or error.errno != errno.EADDRINUSE:
            raise MixresError(f"Cannot serve HTTP at {host}:{port}: {error.strerror}. Try another --http.") from None
        server = Server((host, 0), Handler)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"
        finally:
            server.shutdown()


def _host(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


def _parse(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//:{address}" if address.isdecimal() else f"//{address}")
        if parts.port is not None:
            return parts.hostname or DEFAULT_ADDRESS[0], parts.port
    except ValueError:
        pass
    raise MixresError("--http takes PORT or HOST:PORT, as in 127.0.0.1:9883.")
