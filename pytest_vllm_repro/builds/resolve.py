"""Spec -> Source."""

from pytest_vllm_repro.builds.releases import package_source
from pytest_vllm_repro.builds.source import Source
from pytest_vllm_repro.builds.spec import Kind, Spec
from pytest_vllm_repro.support.errors import Blocked


def moves(spec: Spec) -> bool:
    return spec.version is None


def resolve(spec: Spec) -> Source:
    if spec.kind is not Kind.PACKAGE:
        raise Blocked(f"{spec.label}: this form of spec cannot be installed yet.")
    return package_source(spec)
