"""A build that has lost files since it was installed shows nothing about vLLM."""

import os
import re

from packaging.utils import canonicalize_name

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.checksums import rows_of
from pytest_vllm_repro.builds.probe import check_import
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.verdict.faults import FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, Verdict

_LACKS_A_FILE = re.compile(
    r"No module named|cannot import name|No such file|cannot open shared object|module \S+ has no attribute"
    r"|its log names no cause"
)


def damage_behind(judgement: Judgement, build: Build) -> str | None:
    """Return what is wrong with the build, and the fix. Looking takes seconds, so it needs a suspicion."""
    fault = judgement.fault
    if fault is None or fault.kind not in (FaultKind.CRASH, FaultKind.HTTP) or build.image:
        return None
    lacks_a_file = _LACKS_A_FILE.search(fault.summary + fault.reply)
    # Users prune their own environments on purpose, so there a gap alone explains nothing.
    if not (lacks_a_file or (build.managed and judgement.verdict is Verdict.FAILED)):
        return None
    fix = f"Delete {build.python.parents[2]}, and it is installed afresh." if build.managed else "Repair it."
    if lost := _first_lost(build):
        return f"The build {build.spec.label} is damaged: {lost} is gone. {fix}"
    if lacks_a_file and fault.phase == "start" and not build.edit:
        try:
            check_import(
                build.python, f"The build {build.spec.label} is damaged, and", build.env, managed=False
            )
        except Blocked as error:
            return str(error)
    return None


def _first_lost(build: Build) -> str | None:
    site = str(build.site_packages)
    for record in build.site_packages.glob("*.dist-info/RECORD"):
        for name, checksum, _ in rows_of(record):
            if checksum and not name.startswith("..") and not os.path.exists(os.path.join(site, name)):
                return name
    names = {
        canonicalize_name(folder.name.partition("-")[0]) for folder in build.site_packages.glob("*-info")
    }
    return next(
        (f"the package {name}" for name in build.packages if build.managed and name not in names), None
    )
