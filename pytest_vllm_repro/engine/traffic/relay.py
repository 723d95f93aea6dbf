"""Listens at `engine.url`, and passes bytes to the engine and back as they come, one connection for each."""

import asyncio
import resource
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from pytest_vllm_repro.engine.traffic.recording import Recording
from pytest_vllm_repro.engine.traffic.tap import Tap

_BACKLOG = 4096
_OPEN_FILES = 65535  # What vLLM gives itself.
_TURNS_TO_READ = 12  # The event loop needs about half of these to accept a connection and read from it.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Relay:
    def __init__(self, engine_port: int) -> None:
        # Each connection takes two more descriptors than the test counted on.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        self.recording = Recording()
        self._engine_port = engine_port
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.port: int = self._listener.getsockname()[1]
        self._ends: set[_End] = set()
        self._joining: set[asyncio.Task[None]] = set()
        self._loop = asyncio.SelectorEventLoop()
        self._over = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="vllm-relay", daemon=True)
        self._thread.start()

    def catch_up(self) -> None:
        """Return once what clients have sent so far is on record."""

        async def take_turns() -> None:
            for _ in range(_TURNS_TO_READ):
                await (asyncio.wait(self._joining, timeout=1) if self._joining else asyncio.sleep(0))

        if self._thread.is_alive():
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(take_turns(), self._loop).result(_TURNS_TO_READ)

    def close(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await self._loop.create_server(self._accept, sock=self._listener, backlog=_BACKLOG)
        await self._over.wait()
        server.close()
        for end in sorted(self._ends, key=lambda end: end.side != "engine"):
            end.reset()

    def _accept(self) -> "_End":
        tap = Tap(self.recording)
        client, engine = _End("client", tap, self._ends), _End("engine", tap, self._ends)
        client.peer, engine.peer = engine, client

        async def join() -> None:
            try:
                await self._loop.create_connection(lambda: engine, "127.0.0.1", self._engine_port)
            except OSError:
                client.reset()

        def on_accepted() -> None:
            client.transport.pause_reading()
            task = self._loop.create_task(join())
            self._joining.add(task)
            task.add_done_callback(self._joining.discard)

        client.on_connected, engine.on_connected = on_accepted, lambda: client.transport.resume_reading()
        return client


class _End(asyncio.Protocol):
    """One of the two sockets. Its peer does whatever it sees: send, stop reading, close or reset."""

    peer: "_End"
    transport: asyncio.Transport
    on_connected: Callable[[], None]

    def __init__(self, side: str, tap: Tap, connected: set["_End"]) -> None:
        self.side, self._tap, self._connected = side, tap, connected
        self._observe = tap.from_client if side == "client" else tap.from_engine
        self._has_finished = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connected.add(self)
        self.on_connected()

    def data_received(self, data: bytes) -> None:
        self._observe(data)  # First, so that a test never acts on a reply that is not on record.
        if not self.peer.transport.is_closing():
            self.peer.transport.write(data)

    def eof_received(self) -> bool:
        self._has_finished = True
        self._tap.closed(self.side)
        with suppress(OSError):
            self.peer.transport.write_eof()
        return not self.peer._has_finished

    def connection_lost(self, exc: Exception | None) -> None:
        self._connected.discard(self)
        if self.side == "client":
            self._tap.client_is_gone()
        self._tap.closed(self.side)
        if self.peer in self._connected:
            if exc is not None:
                self.peer._close_with_reset()
            self.peer.transport.close()

    def pause_writing(self) -> None:
        self.peer.transport.pause_reading()
        if self.side == "client":
            self._tap.client_is_reading(False)

    def resume_writing(self) -> None:
        self.peer.transport.resume_reading()
        if self.side == "client":
            self._tap.client_is_reading(True)

    def reset(self) -> None:
        self._close_with_reset()
        self.transport.abort()

    def _close_with_reset(self) -> None:
        with suppress(OSError):
            self._socket().setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def _socket(self) -> socket.socket:
        return cast(socket.socket, self.transport.get_extra_info("socket"))
