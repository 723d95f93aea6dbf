"""Neither side can tell that the relay is there, and what passes is on record."""

import http.client
import socket
import struct
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_vllm_repro.engine.client import metric_value
from pytest_vllm_repro.engine.traffic.recording import Recording
from pytest_vllm_repro.engine.traffic.relay import Relay
from pytest_vllm_repro.engine.traffic.tap import Tap

GET = b"GET /a HTTP/1.1\r\n\r\n"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
MIB = 1 << 20


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def read(end, size):
    return end.recv(size, socket.MSG_WAITALL)


def soon(condition):
    return any(condition() or time.sleep(0.01) for _ in range(1000))


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def relay(server):
    with closing(Relay(server.getsockname()[1])) as relay:
        yield relay


@pytest.fixture
def ends(server, relay):
    with socket.create_connection(("127.0.0.1", relay.port)) as client, server.accept()[0] as engine:
        yield client, engine


@given(st.integers(1, 60))
def test_a_kept_connection_is_read_the_same_however_its_bytes_are_cut(size):
    talk = [
        (b"HEAD /a HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"),
        (
            b"POST /b?c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk(b"\xff\0") + chunk(b""),
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 400 Bad\r\nContent-Length: 2\r\n\r\nno",
        ),
        (GET, STREAM + chunk(b'data: {"text": "error"}\n\n') + chunk(b"")),
        (GET, STREAM + chunk(b'data: {"error": {"code": 503}}\n\ndata: [DONE]\n\n') + chunk(b"")),
    ]
    tap = Tap(recording := Recording())
    for request, reply in talk:
        for feed, data in ((tap.from_client, request), (tap.from_engine, reply)):
            for at in range(0, len(data), size):
                feed(data[at : at + size])
    seen = [(sent.method, sent.path, sent.body, sent.outcome) for sent in recording.exchanges()]
    assert seen == [
        ("HEAD", "/a", b"", 200),
        ("POST", "/b?c", b"\xff\0", 400),
        ("GET", "/a", b"", 200),
        ("GET", "/a", b"", 503),
    ]
    assert not recording.is_busy
    assert not recording.omissions


def test_an_event_arrives_before_its_stream_ends_and_a_disconnect_reaches_the_engine(ends, relay):
    client, engine = ends
    client.sendall(GET)
    assert read(engine, len(GET)) == GET
    assert relay.recording.pending()
    engine.sendall(first := STREAM + chunk(b"data: 1\n\n"))
    assert read(client, len(first)) == first
    client.close()
    assert engine.recv(1) == b""
    [exchange] = relay.recording.exchanges()
    assert (exchange.closed_by, exchange.stream.events, relay.recording.pending()) == ("client", 1, {})


def test_a_reset_stays_a_reset(ends):
    client, engine = ends
    client.sendall(GET)
    read(engine, len(GET))
    engine.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    engine.close()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_a_client_that_has_closed_its_sending_half_gets_its_reply(ends, relay):
    client, engine = ends
    client.sendall(GET)
    client.shutdown(socket.SHUT_WR)
    assert read(engine, 999) == GET
    engine.sendall(reply := b"HTTP/1.1 500 Oh\r\nContent-Length: 0\r\n\r\n")
    engine.close()
    assert read(client, 999) == reply
    assert [(sent.status, sent.closed_by) for sent in relay.recording.exchanges()] == [(500, None)]


@pytest.mark.parametrize(
    ("request_", "reply", "omission"),
    [
        (b"\x16\x03 no HTTP", b"nor this", "other than HTTP"),
        (
            b"GET /v1/realtime HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
            b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x81\x01a",
            "WebSocket",
        ),
    ],
)
def test_what_cannot_be_recorded_still_passes_and_is_owned_up_to(ends, relay, request_, reply, omission):
    client, engine = ends
    for sender, receiver, data in [
        (client, engine, request_),
        (engine, client, reply),
        (client, engine, b"\x88"),
    ]:
        sender.sendall(data)
        assert read(receiver, len(data)) == data
    assert omission in str(relay.recording.omissions)
    assert not relay.recording.is_busy


def test_a_gigabyte_passes_in_bounded_memory_and_a_slow_reader_is_no_hang(server, relay):
    event = chunk(b"data: " + b"x" * (MIB - 8) + b"\n\n")

    def serve():
        with server.accept()[0] as engine:
            engine.recv(999)
            for data in (STREAM, *[event] * 1024, chunk(b"")):
                engine.sendall(data)

    threading.Thread(target=serve, daemon=True).start()
    tracemalloc.start()
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", relay.port)) as client:
            client.request("GET", "/")
            reply = client.getresponse()
            assert soon(lambda: not relay.recording.pending())
            received = sum(map(len, iter(lambda: reply.read(MIB), b"")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    [exchange] = relay.recording.exchanges()
    assert (received, exchange.reply_size, exchange.stream.events) == (1024 * MIB, 1024 * MIB, 1024)
    assert peak < 16 * MIB
    assert len(exchange.reply) == 64 << 10  # All that the evidence gets.


def test_an_upload_past_the_limit_passes_but_is_not_kept(ends, relay):
    client, engine = ends
    upload = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (65 * MIB) + bytes(65 * MIB)
    with ThreadPoolExecutor() as pool:
        pool.submit(client.sendall, upload)
        assert read(engine, len(upload)) == upload
    assert relay.recording.exchanges()[0].body is None
    assert "64 MiB" in str(relay.recording.omissions)


def test_a_metric_is_zero_only_if_the_engine_declares_it():
    page = (
        '# TYPE vllm:a_total counter\n# TYPE vllm:b histogram\nvllm:used{x="1"} 2.0\nvllm:used{x="2"} 3.0\n'
    )
    assert [metric_value(page, name) for name in ("vllm:a_total", "vllm:b_count", "vllm:used")] == [0, 0, 5]
    with pytest.raises(LookupError, match="nearest names are vllm:used"):
        metric_value(page, "vllm:usde")
