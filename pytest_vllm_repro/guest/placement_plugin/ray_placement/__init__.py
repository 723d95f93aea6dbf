"""A vLLM plugin that puts an engine's workers on the devices that pytest reserved, in the build under test.

Left alone, vLLM packs them onto as few nodes as it can, and Ray starts them in its own interpreter.
"""

from __future__ import annotations

import json
import os
from typing import Any


def register() -> None:
    setting = os.environ.get("PYTEST_VLLM_REPRO_RAY")
    if not setting:
        return
    import ray

    plan, init = json.loads(setting), ray.init

    def join(address: str | None = None, **options: Any) -> Any:
        runtime_env = {**(options.get("runtime_env") or {}), "py_executable": plan["launcher"]}
        return init(
            plan["address"], **{**options, "runtime_env": runtime_env, "_node_ip_address": plan["ip"]}
        )

    def reserved_group() -> Any:
        from ray.util.placement_group import PlacementGroup

        return PlacementGroup(ray.PlacementGroupID.from_hex(plan["group"])) if ray.is_initialized() else None

    if not hasattr(ray.util, "get_current_placement_group"):
        raise ImportError("this Ray has no ray.util.get_current_placement_group, by which workers are placed")
    ray.init = join
    ray.util.get_current_placement_group = reserved_group
