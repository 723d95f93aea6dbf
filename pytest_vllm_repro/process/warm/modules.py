"""What a fork server imports. A build may lack any of these."""

from collections.abc import Mapping

from packaging.specifiers import SpecifierSet

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.facts import preloaded

_EVERYWHERE = (
    *preloaded.EVERYWHERE,
    "model_hosting_container_standards.sagemaker",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
)
# No edit of vLLM changes what the first of these does, so it comes before the workers' modules.
_ON_SIMULATED_CARDS = (
    "vllm_repro_simulator.preload",
    "triton.experimental.gluon.nvidia.hopper",
    *preloaded.ON_SIMULATED_CARDS,
)


def modules_for(build: Build, env: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Return the modules to import, under the keys of a fork server's orders."""
    own = preloaded.ON_CPU if build.platform == "cpu" else ()
    if "SIMULATED_CARD" in env:
        warms_up = build.runs_like and build.runs_like in SpecifierSet(preloaded.WARM_UP_RELEASES)
        own = _ON_SIMULATED_CARDS + (preloaded.IN_WARM_UP if warms_up else ())
    if "RAY_ADDRESS" in env:
        in_driver = (*_EVERYWHERE, "ray.dag", *preloaded.IN_RAY_DRIVERS)
        return {"for_workers": preloaded.IN_RAY_WORKERS + own, "optional": in_driver}
    return {"for_workers": (), "optional": _EVERYWHERE + own}
