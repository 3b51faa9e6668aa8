"""A loopback TCP proxy that fails on request. Its threads do not depend on the test's loop."""

import contextlib
import queue
import socket
import threading
import time

import redis.asyncio

from .servers import HOST


class Proxy(contextlib.AbstractContextManager):
    def __init__(self, port, delay=0):
        """`delay` is added in each direction."""
        self.target, self.delay = port, delay
        self.refusing = False
        self.open = threading.Event()
        self.open.set()
        self.pipes = []
        self.trap = None
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def client(self, **settings):
        return redis.asyncio.Redis(host=HOST, port=self.port, **settings)

    def reset(self):
        """Break every connection."""
        pipes, self.pipes = self.pipes, []
        for pipe in pipes:
            pipe.close()

    @contextlib.contextmanager
    def outage(self):
        """Break every connection, and every new one."""
        self.refusing = True
        self.reset()
        try:
            yield
        finally:
            self.refusing = False

    @contextlib.contextmanager
    def black_hole(self):
        """Hold back all traffic. As with TCP, it arrives when the block ends."""
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()

    def silence(self, subscribers_only=False):
        """Swallow the traffic of today's connections for good. New ones work."""
        for pipe in self.pipes:
            pipe.silent |= pipe.subscriber or not subscribers_only

    def lose_reply(self, verb):
        """Let Redis run the next request with `verb`, then break the connection."""
        self.trap = _Trap(verb, withhold=False)
        return self.trap

    def withhold(self, verb):
        """Break the client's side at the next request with `verb`. `deliver()` sends it late."""
        self.trap = _Trap(verb, withhold=True)
        return self.trap

    def __exit__(self, *_):
        self.refusing = True
        _shut(self._listener)
        self.open.set()
        self.reset()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection((HOST, self.target))
                except OSError:
                    client.close()
                else:
                    self.pipes.append(_Pipe(self, client, server))


class _Trap:
    def __init__(self, verb, withhold):
        self.marker, self.withhold = b"\r\n%b\r\n" % verb, withhold
        self.sprung, self.answered = threading.Event(), threading.Event()
        self.server = self.data = None

    def deliver(self):
        """Send the request, and wait until Redis has run it."""
        self.server.sendall(self.data)
        assert self.answered.wait(10)


class _Pipe:
    def __init__(self, proxy, client, server):
        self.proxy, self.client, self.server = proxy, client, server
        self.silent = self.subscriber = False
        self.trap = None
        for end in (client, server):  # before any thread, which may close both
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for source, sink in ((client, server), (server, client)):
            chunks = queue.SimpleQueue()
            threading.Thread(target=self._read, args=(source, chunks), daemon=True).start()
            threading.Thread(target=self._write, args=(sink, chunks), daemon=True).start()

    def close(self):
        _shut(self.client)
        _shut(self.server)

    def _read(self, source, chunks):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                chunks.put((time.monotonic() + self.proxy.delay, data))
        chunks.put((0, b""))

    def _write(self, sink, chunks):
        with contextlib.suppress(OSError):
            while True:
                due, data = chunks.get()
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                self.proxy.open.wait()
                if self.trap and sink is self.client:
                    self.trap.answered.set()
                    break
                if sink is self.server and self._withheld(data):
                    return
                if not data:
                    break
                if not self.silent:
                    sink.sendall(data)
        if not self.silent:
            self.close()

    def _withheld(self, request):
        self.subscriber |= b"SUBSCRIBE" in request
        trap = self.proxy.trap
        if trap is None or trap.marker not in request:
            return False
        self.proxy.trap, self.trap = None, trap
        trap.server, trap.data = self.server, request
        if trap.withhold:
            _shut(self.client)
        trap.sprung.set()
        return trap.withhold


def _shut(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()
