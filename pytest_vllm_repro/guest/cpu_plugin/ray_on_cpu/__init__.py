"""A vLLM platform plugin that lets a CPU build use its Ray executor, with none of vLLM's files changed."""


def platform_class() -> str:
    return "ray_on_cpu.platform.RayCpuPlatform"
