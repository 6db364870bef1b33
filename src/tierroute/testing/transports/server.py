"""The simulator behind a real socket, for other processes and for the SDK's own transport."""

import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from tierroute.testing.api.service import Api
from tierroute.testing.wire.responses import POLL_SECONDS, WireResponse, script_failure

_STOP_POLL_SECONDS = 0.01


@contextmanager
def serve(api: Api) -> Iterator[str]:
    with _Server(api) as server:
        threading.Thread(target=server.serve_forever, args=(_STOP_POLL_SECONDS,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.stop()


class _Server(ThreadingTCPServer):
    """A loopback server with a thread for each connection."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, api: Api) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api = api
        self.stopping = threading.Event()
        self._connections: set[socket.socket] = set()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def stop(self) -> None:
        """Stop accepting, then wake every thread that idles or hangs on a connection."""
        self.shutdown()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.stopping.set()


class _Handler(BaseHTTPRequestHandler):
    """Passes the requests of one connection to the simulated API."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(OSError):  # A client may leave at any moment.
            super().handle()

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        content = self.rfile.read(length)
        if len(content) < length:
            self.close_connection = True
            return
        with ExitStack() as flight:
            response = self._answer(content, flight)
            self.server.stopping.wait(self.server.api.latency)
            if response.ending == "complete":
                flight.close()  # Before the client has its answer, or its next request would seem to overlap.
            else:
                self.close_connection = True
            self._send(response)
            if response.more:
                self._keep_sending(response.more)
            if response.ending in ("hang", "timeout"):
                self.rfile.read()  # Returns when either side closes the connection.

    do_GET = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        """Stay silent."""

    def _answer(self, content: bytes, flight: ExitStack) -> WireResponse:
        exchange = self.server.api.exchange(self.command, self.path, content, beta="anthropic-beta" in self.headers)
        try:
            return flight.enter_context(exchange)
        except BaseException as error:  # Such as `pytest.fail`, which would end this thread and look like an outage.
            return script_failure(error)

    def _send(self, response: WireResponse) -> None:
        if response.status is None:
            return
        self.send_response(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        if response.is_stream:
            self.send_header("transfer-encoding", "chunked")
            last_chunk = b"0\r\n\r\n" if response.ending == "complete" and not response.more else b""
            body = b"%x\r\n%b\r\n%b" % (len(response.body), response.body, last_chunk)
        else:
            self.send_header("content-length", str(len(response.body)))
            body = response.body
        self.end_headers()
        self.wfile.write(body)

    def _keep_sending(self, more: Callable[[], bytes | None]) -> None:
        """Until the stream ends, or the client leaves, which makes its socket readable."""
        self.close_connection = True
        while not select.select([self.connection], [], [], POLL_SECONDS)[0] and (chunk := more()) is not None:
            if chunk:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
