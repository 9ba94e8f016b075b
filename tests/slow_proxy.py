"""A loopback HTTP proxy that delays and logs requests to a local server, and injects failures."""

import contextlib
import re
import socket
import socketserver
import threading
import time

_UNAVAILABLE_RESPONSE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards requests that have no body to `port`, after `delay` seconds.

    Each request pops one entry, "drop" or "503", from `injected_failures`, if it is not empty.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, port, delay=0.0):
        super().__init__(("127.0.0.1", 0), _ConnectionHandler)
        self.target, self.delay = ("127.0.0.1", port), delay
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests, self.injected_failures = [], []
        self.pending_requests, self.max_pending_requests = set(), 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_requested_ranges(self):
        """Return the path, start and exclusive end of each range request."""
        matches = (
            re.match(r"GET (\S+).*bytes=(\d+)-(\d+)", header, re.S) for header in self.requests
        )
        return [(match[1], int(match[2]), int(match[3]) + 1) for match in matches if match]


class _ConnectionHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        proxy = self.server
        with contextlib.suppress(OSError), socket.create_connection(proxy.target) as upstream:
            threading.Thread(target=self._relay_responses, args=(upstream,), daemon=True).start()
            header = b""
            for line in self.rfile:
                header += line
                if line == b"\r\n":
                    if not self._forward_request(header, upstream):
                        break
                    header = b""
            upstream.shutdown(socket.SHUT_RDWR)

    def _forward_request(self, header, upstream):
        proxy, failure = self.server, None
        proxy.requests.append(header.decode())
        proxy.pending_requests.add(self)
        proxy.max_pending_requests = max(proxy.max_pending_requests, len(proxy.pending_requests))
        time.sleep(proxy.delay)
        proxy.pending_requests.remove(self)
        with contextlib.suppress(IndexError):
            failure = proxy.injected_failures.pop()
        if failure == "503":
            self.request.sendall(_UNAVAILABLE_RESPONSE)
        elif not failure:
            upstream.sendall(header)
        return failure != "drop"

    def _relay_responses(self, upstream):
        buffer = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while byte_count := upstream.recv_into(buffer):
                self.request.sendall(buffer[:byte_count])
            self.request.shutdown(socket.SHUT_RDWR)
