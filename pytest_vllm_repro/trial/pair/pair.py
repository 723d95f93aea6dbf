"""A prefill producer and a decode consumer, on separate devices, behind a proxy."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.engine.signs import COMPLETION
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.guest.replay.endpoint import Endpoint, loopback_client, prepare
from pytest_vllm_repro.guest.replay.player import Reply
from pytest_vllm_repro.hardware.leases.ports import reserve_ports
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.pair.connectors import CONNECTORS, PORTS_PER_DEVICE, SIDES, Connector, Side
from pytest_vllm_repro.trial.pair.proxy import Proxy

# Connectors move whole blocks, and a CPU build's block has 128 tokens.
_HANDSHAKE_TOKENS = 140
_COUNTER_DELAY_SECONDS = 3.0


def start_pair(
    engines: TrialEngines, launch: Launch, connector_name: str, transfer: Mapping[str, Any]
) -> "Pair":
    """Return once one request's KV has gone from the producer to the consumer."""
    lease = engines.launcher.lease
    check_pair(launch, connector_name, transfer, len(lease.devices))
    ports = reserve_ports(lease, PORTS_PER_DEVICE * len(lease.devices))
    connector = CONNECTORS[connector_name](
        ports, engines.launcher.folder / "kv", engines.launcher.build.platform
    )
    launches = {side: side_launch(launch, side, connector_name, connector, transfer) for side in SIDES}
    # NCCL's connectors wait for their peer at start-up, so both are launched before either is awaited.
    servers = engines.start_peers({side: VllmServe(its_launch) for side, its_launch in launches.items()})
    servers[1].start = replace(servers[1].start, takes_kv_from=servers[0].name)
    pair = Pair(servers[0], servers[1], connector)
    lease.on_release.callback(pair._close)
    for server in servers:
        # A request that bypasses the proxy kills a P2pNccl engine, and hangs a PyNccl consumer.
        server.probes = [pair._probe]
        server.wait_until_ready()
    pair._shake_hands()
    return pair


def check_pair(launch: Launch, connector_name: str, transfer: object, devices: int) -> None:
    if not isinstance(connector_name, str) or connector_name not in CONNECTORS:
        raise BadInput(f"connector={connector_name!r}: the proxy knows {', '.join(CONNECTORS)}")
    if launch.sets("kv_transfer_config") or not isinstance(transfer, Mapping):
        raise BadInput("vllm_pair writes --kv-transfer-config; give further fields as a dict in transfer=")
    if devices < 2 or devices % 2:
        raise BadInput(
            f"a pair cannot split {devices} device(s) in two: mark the test gpu(count=N), "
            "where N is twice what one engine needs"
        )


def side_launch(
    launch: Launch, side: Side, connector_name: str, connector: Connector, transfer: Mapping[str, Any]
) -> Launch:
    own = connector.config(side)
    config = {"kv_connector": connector_name, "kv_role": f"kv_{side}", **own, **transfer}
    if (extra := "kv_connector_extra_config") in own:
        config[extra] = {**own[extra], **transfer.get(extra, {})}
    flags = {**launch.flags, "kv_transfer_config": config}
    return replace(launch, flags=flags, env={**connector.env(side), **launch.env})


def common_launch(producer: Launch) -> Launch:
    """Return what the test gave to `vllm_pair`."""
    flags = dict(producer.flags)
    connector = CONNECTORS[flags.pop("kv_transfer_config")["kv_connector"]]([0], Path(), "")
    env = {name: value for name, value in producer.env.items() if name not in connector.env(SIDES[0])}
    return replace(producer, flags=flags, env=env)


class Pair(Endpoint):
    """Takes requests as an `Engine` does. A fault names the side on which it happened."""

    _lacking = BadInput

    def __init__(self, producer: Server, consumer: Server, connector: Connector) -> None:
        self._servers = (producer, consumer)
        self._connector = connector
        self._proxy = Proxy(self._forward)
        self.producer = Engine(producer)
        self.consumer = Engine(consumer)
        for server in self._servers:
            server.client.public_ports.append(self._proxy.server_port)
        self._http = loopback_client(self.url)

    def __repr__(self) -> str:
        return f"<Pair {self.model} at {self.url}>"

    @property
    def url(self) -> str:
        return self._proxy.url

    @property
    def model(self) -> str:
        return self.consumer.model

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        if method == "GET":
            return self.consumer.get(path, **options)
        reply = prepare(self._http, method, path, **options)()
        if reply.is_server_error:
            # The proxy's 502 is only the echo of a fault, and the first fault of either engine counts.
            self._servers[0].raise_any_fault()
        return self._servers[1].for_test(reply)

    def transfers(self) -> int:
        """Return a count that grows whenever the consumer takes KV from the producer."""
        try:
            return self._connector.transfers(self.consumer)
        except LookupError as error:
            raise Blocked(f"this build has no counter that would show a transfer of KV: {error}") from None

    def _forward(self, path: str, request: dict[str, Any], probe: bool = False) -> httpx.Response:
        producer, consumer = self._servers
        sending = {"headers": {"X-Request-Id": self._connector.request_id()}, "probe": probe}
        prefilled = producer.post(path, json=self._connector.prefill_request(request), **sending)
        if not prefilled.is_success:
            return prefilled
        return consumer.post(path, json=self._connector.decode_request(request, prefilled), **sending)

    def _probe(self, prompt: object = "Hello") -> Reply:
        body = {**COMPLETION, "model": self.model, "prompt": prompt}
        try:
            reply = self._forward("/v1/completions", body, probe=True)
        except httpx.HTTPError as error:
            return Reply(None, repr(error))
        return Reply(reply.status_code, reply.text)

    def _shake_hands(self) -> None:
        # A pair that cannot pass on its first KV never served, which is not a death under load.
        for server in self._servers:
            server.watch.phase = "start"
        reply = self._probe([ord("a")] * _HANDSHAKE_TOKENS)
        for server in self._servers:
            server.watch.phase = "serving"
        if reply.status != 200:
            raise AssertionError(f"the pair refused its first request: {reply}")
        deadline = time.monotonic() + _COUNTER_DELAY_SECONDS
        while not self.transfers():
            if time.monotonic() > deadline:
                raise AssertionError(
                    "the pair answers, but no KV went from the producer to the consumer, which computed it "
                    "again; look for the connector's messages in both logs"
                )
            time.sleep(0.1)

    def _close(self) -> None:
        self._proxy.close()
        self._http.close()
