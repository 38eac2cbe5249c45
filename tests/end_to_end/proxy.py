"""A relay between a client and a test's own server, which can cut the connection at a chosen point."""

import math
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.behind) as behind:
            upward = threading.Thread(target=self.pump, args=(self.requests(), behind, self.request))
            upward.start()
            self.pump(self.replies(behind), self.request, behind)
            upward.join()

    def pump(self, parts, sink, source):
        with suppress(OSError):
            for part in parts:
                sink.sendall(part)
        for end in (sink, source):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def requests(self):
        while (part := self.request.recv(1 << 16)) and not self.server.is_cut("bytes_to_pass", len(part)):
            yield part

    def replies(self, behind):
        """HTTP/2 frames. A small reply is one frame of type 0."""
        with behind.makefile("rb") as frames:
            while (head := frames.read(9)) and not self.server.is_cut("replies_to_pass", head[3] == 0):
                yield head + frames.read(int.from_bytes(head[:3]))


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    bytes_to_pass = replies_to_pass = math.inf
    cuts = 0

    def is_cut(self, allowance, spent):
        left = getattr(self, allowance) - spent
        setattr(self, allowance, math.inf if left < 0 else left)
        self.cuts += left < 0
        return left < 0


@contextmanager
def relaying(address):
    with Proxy(("127.0.0.1", 0), _Relay) as proxy:
        proxy.behind = "127.0.0.1", int(address.rpartition(":")[2])
        proxy.address = f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
