"""Installs a bisect's builds, one at a time and ahead of need, and keeps them within a disk cap."""

import contextlib
from collections.abc import Callable, Set

from pytest_vllm_repro.bisection.resume import ResumeFile
from pytest_vllm_repro.builds.cache import installed as cache
from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.prefetch import Prefetch
from pytest_vllm_repro.builds.spec import Kind, Spec, parse_spec
from pytest_vllm_repro.support.errors import BadInput, Blocked


class Installs:
    def __init__(self, resume: ResumeFile, *, cap_bytes: float, say: Callable[[str], None]) -> None:
        self._resume, self._cap_bytes, self._say = resume, cap_bytes, say
        self._prefetch: Prefetch | None = None
        self._ready: dict[Spec, bool] = {}
        self._prefetched: set[Spec] = set()
        self._blocked: set[Spec] = set()
        self._at_cap = False
        self._measured: tuple[list[Spec], int] = ([], 0)

    def is_ready(self, spec: Spec) -> bool:
        if self._prefetch and not self._prefetch.is_running:
            self.stop()
        if spec not in self._ready:
            self._ready[spec] = cache.is_installed(spec)
        return self._ready[spec]

    @property
    def can_prefetch(self) -> bool:
        return not self._at_cap and not (self._prefetch and self._prefetch.is_running)

    def install(self, spec: Spec) -> None:
        """Raise BadInput when it does not exist. Other trouble is left for its trial to record."""
        if self.is_ready(spec):
            return
        if self._prefetch and self._prefetch.spec == spec:
            self._say(f"{spec.label}: waiting for its install to finish")
            self._prefetch.wait()
        self.stop()
        if spec in self._blocked:  # its trial will try once more, and record why
            return
        self._claim(spec)
        with contextlib.suppress(Blocked):
            ensure_build(spec, self._say)
            self._ready[spec] = True

    def prefetch(self, spec: Spec) -> None:
        if spec in self._prefetched:
            return
        self.stop()
        self._prefetched.add(spec)
        self._claim(spec)
        self._prefetch = Prefetch(spec)

    def stop(self) -> None:
        """End the install that runs ahead."""
        if self._prefetch is None:
            return
        ahead, self._prefetch = self._prefetch, None
        ahead.stop()
        self._ready[ahead.spec] = ahead.succeeded
        if ahead.was_blocked:
            self._blocked.add(ahead.spec)

    def trim(self, *, needed: Set[str], useful: Set[str]) -> None:
        """Remove builds that this bisect installed until they fit the cap, the `useful` ones last."""
        needed = {*needed, self._prefetch.spec.label} if self._prefetch else needed
        ours = self._ours()
        spare = [spec for spec in ours if spec.label not in needed]
        spare.sort(key=lambda spec: spec.label in useful)
        while (over := self._disk_used(ours) > self._cap_bytes) and spare:
            spec = spare.pop(0)
            if cache.remove_build(spec):
                self._say(f"{spec.label}: removed, to stay under --max-disk")
                self._ready[spec] = False
                ours.remove(spec)
                self._resume.notes.installed.remove(spec.label)
                self._resume.save()
        self._at_cap = over

    def _ours(self) -> list[Spec]:
        """Return the claimed builds that are on disk, less any that somebody also has under another name."""
        ours = []
        for label in self._resume.notes.installed:
            with contextlib.suppress(BadInput):  # a wheel file that is gone
                spec = parse_spec(label, simulated=self._resume.card is not None)
                manifests = [entry.read() for entry in cache.entries_of(spec)]
                if manifests and all(manifest and len(manifest.answers) == 1 for manifest in manifests):
                    ours.append(spec)
        return ours

    def _disk_used(self, specs: list[Spec]) -> int:
        # Measuring takes seconds, and most trials install nothing.
        if self._measured[0] != specs:
            self._measured = (list(specs), cache.disk_used(specs))
        return self._measured[1]

    def _claim(self, spec: Spec) -> None:
        """Notes, before installing, that this build is ours to remove."""
        ours = self._resume.notes.installed
        if spec.kind is not Kind.IMAGE and not cache.entries_of(spec) and spec.label not in ours:
            ours.append(spec.label)
            self._resume.save()
