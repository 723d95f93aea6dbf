"""What each KV connector needs from its two engines and from the proxy, and how it shows a transfer."""

import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import httpx

from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.facts import lines, names

Side = Literal["producer", "consumer"]
SIDES: tuple[Side, Side] = ("producer", "consumer")
PORTS_PER_DEVICE = 2


class Connector:
    """The plain protocol: the producer computes one token, then the consumer gets the original request."""

    def __init__(self, ports: Sequence[int], folder: Path, platform: str) -> None:
        self.first_port: dict[Side, int] = {"producer": ports[0], "consumer": ports[len(ports) // 2]}
        self.folder = folder
        self.platform = platform

    def config(self, side: Side) -> dict[str, Any]:
        """Return the fields of `--kv-transfer-config`, besides the connector's name and role."""
        raise NotImplementedError

    def env(self, side: Side) -> dict[str, str]:
        return {}

    def transfers(self, consumer: Engine) -> int:
        """Return a count that grows only when the consumer takes KV. Without KV it silently recomputes."""
        raise NotImplementedError

    def request_id(self) -> str:
        return uuid.uuid4().hex

    def prefill_request(self, request: dict[str, Any]) -> dict[str, Any]:
        prefill = {**request, "max_tokens": 1, "stream": False}
        for needs_more_tokens in ("max_completion_tokens", "min_tokens", "stream_options"):
            prefill.pop(needs_more_tokens, None)
        return prefill

    def decode_request(self, request: dict[str, Any], prefilled: httpx.Response) -> dict[str, Any]:
        return request


class SharedFolder(Connector):
    def config(self, side: Side) -> dict[str, Any]:
        return {"kv_connector_extra_config": {"shared_storage_path": str(self.folder)}}

    def transfers(self, consumer: Engine) -> int:
        return len(re.findall(lines.KV_READ_FROM_FOLDER, consumer.log))


class PyNccl(Connector):
    def config(self, side: Side) -> dict[str, Any]:
        # Both sides meet at the producer's ports, two for each rank.
        return {"kv_rank": SIDES.index(side), "kv_parallel_size": 2, "kv_port": self.first_port["producer"]}

    def env(self, side: Side) -> dict[str, str]:
        # A transfer that worked is logged only at debug level.
        return {"VLLM_USE_V1": "0", **({"VLLM_LOGGING_LEVEL": "DEBUG"} if side == "consumer" else {})}

    def transfers(self, consumer: Engine) -> int:
        return len(re.findall(lines.KV_RECEIVED, consumer.log))


class Nixl(Connector):
    """The producer's reply says where the KV lies, and the consumer fetches it."""

    def config(self, side: Side) -> dict[str, Any]:
        # That check compares model paths, and each side has its own copy of a generated model.
        config: dict[str, Any] = {"kv_connector_extra_config": {"enforce_handshake_compat": False}}
        return {**config, "kv_buffer_device": "cpu"} if self.platform == "cpu" else config

    def env(self, side: Side) -> dict[str, str]:
        return {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.first_port[side]),
            "UCX_NET_DEVICES": "lo",
        }

    def transfers(self, consumer: Engine) -> int:
        return int(consumer.metric(names.NIXL_TRANSFERS))

    def prefill_request(self, request: dict[str, Any]) -> dict[str, Any]:
        unknown = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
        hold = {"do_remote_decode": True, "do_remote_prefill": False, **unknown}
        return {**super().prefill_request(request), "kv_transfer_params": hold}

    def decode_request(self, request: dict[str, Any], prefilled: httpx.Response) -> dict[str, Any]:
        return {**request, "kv_transfer_params": prefilled.json().get("kv_transfer_params")}


class P2pNccl(Connector):
    """Each side reads its peer's address from the request id."""

    def config(self, side: Side) -> dict[str, Any]:
        # Left alone, each rank pins 32 GiB of host memory.
        return {"kv_port": self.first_port[side], "kv_connector_extra_config": {"mem_pool_size_gb": 1}}

    def env(self, side: Side) -> dict[str, str]:
        # KV is filed under the request id, to which each engine would add a suffix of its own.
        return {"VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1"}

    def transfers(self, consumer: Engine) -> int:
        # The consumer counts the tokens before it has them, and logs the KV that then fails to come.
        if re.search(lines.KV_NEVER_CAME, consumer.log):
            return 0
        return int(consumer.metric(names.TOKENS_FROM_PRODUCER))

    def request_id(self) -> str:
        producer, consumer = (f"127.0.0.1:{self.first_port[side]}" for side in SIDES)
        return f"___prefill_addr_{producer}___decode_addr_{consumer}_{uuid.uuid4().hex}"


CONNECTORS: dict[str, type[Connector]] = {
    "ExampleConnector": SharedFolder,
    "NixlConnector": Nixl,
    "P2pNcclConnector": P2pNccl,
    "PyNcclConnector": PyNccl,
    "SharedStorageConnector": SharedFolder,
}
