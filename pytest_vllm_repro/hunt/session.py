"""One hunt: rounds of set-ups and requests, until the budget is spent."""

import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.catalogue.pytest_runs import Catalogue
from pytest_vllm_repro.hardware.inventory import hardware_record
from pytest_vllm_repro.hunt.confirm import Confirmer, sent_in, suspects
from pytest_vllm_repro.hunt.coverage import Coverage, tally
from pytest_vllm_repro.hunt.drawing import draw
from pytest_vllm_repro.hunt.findings import Finding, HuntFolder, Stored, finding_id, summary_of
from pytest_vllm_repro.hunt.known import similar_triggers, surely_known
from pytest_vllm_repro.hunt.prober import Prober, RequestEffect
from pytest_vllm_repro.hunt.requests import Requests
from pytest_vllm_repro.hunt.schema import OpenApi
from pytest_vllm_repro.hunt.setups import Flags, accepted_options, combinations
from pytest_vllm_repro.hunt.steering import Steering
from pytest_vllm_repro.hunt.subjects import odd_models, plain
from pytest_vllm_repro.scenario.case_file import PLAIN_REQUEST
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import FIRST_ENGINE, Request, Scenario, scenario_from_json
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.signals import time_limit, uninterrupted
from pytest_vllm_repro.support.text import count, one_line
from pytest_vllm_repro.verdict.describing import symptom_for
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.same_failure import cause_record

_PLAIN = Launch(plain())
# Values with longer replies, such as hundreds of choices, would slow every mixture that held them.
_LONGEST_MIXABLE_REPLY = 4000
_REQUESTS_FOR_A_SETUP = 10


@dataclass(frozen=True)
class _Round:
    """How much of each kind of work."""

    models: int
    setups: int
    """Sets of options. One that fails is split in two, and its halves are not counted again."""
    single_fields: int
    mixtures: int


# A GPU adds kernels, which set-ups reach. The API in front of them is the same as on a CPU.
_ON_CPU, _ON_GPU = _Round(1, 5, 1000, 400), _Round(8, 2, 200, 30)


@dataclass
class HuntProgress:
    """All that a resumed hunt needs in order to go on as if it had not stopped."""

    round: int = 0
    fields_tried: int = 0
    accepted: list[int] = field(default_factory=list)
    setups_left: list[Flags] = field(default_factory=list)


class Hunt:
    def __init__(
        self,
        prober: Prober,
        confirmer: Confirmer,
        folder: HuntFolder,
        seed: int,
        known: Catalogue,
    ) -> None:
        self._prober, self._confirmer, self._folder, self._seed = prober, confirmer, folder, seed
        self._known = known
        self._steering = Steering()

    def run(self, budget: float) -> None:
        """Hunt until OutOfTime is raised, or Ctrl-C. Installing the build takes none of the budget."""
        with closing(self._prober):
            trial = self._prober.open()
            self._build = trial.build
            self._hardware = str(hardware_record(trial.devices.inventory, self._build.platform, ())["label"])
            name = f"seed-{self._seed}-{digest(self._build.id, self._hardware)}.json"
            progress = self._stored(Path("progress", name), HuntProgress())
            coverage = self._stored(Path("coverage", name), Coverage(requests=progress.fields_tried))
            self._prober.coverage = coverage
            coverage.build, coverage.hardware, coverage.seed = (
                self._build.spec.label,
                self._hardware,
                self._seed,
            )
            self._folder.write(Path("progress", name), progress)
            try:
                with time_limit(budget):
                    self._hunt(name, progress, time.monotonic() + budget)
            finally:
                with uninterrupted():
                    self._folder.write(Path("coverage", name), coverage)

    def _stored(self, file: Path, default: Stored) -> Stored:
        stored = self._folder.path / file
        return self._folder.read(stored, type(default)) if stored.exists() else default

    def _hunt(self, name: str, progress: HuntProgress, end: float) -> None:
        requests = self._requests()
        for finding in self._own_findings():
            self._take_up(finding)
        self._confirmer.confirm(self._own_findings())
        while True:
            self._round(requests, progress)
            self._folder.write(Path("progress", name), progress)
            self._folder.write(Path("coverage", name), self._prober.coverage)
            self._confirmer.confirm(self._own_findings())
            done = f"{count(self._prober.requests, 'request')}, {count(self._prober.starts, 'start')}"
            say(f"round {progress.round}: {done} so far, {end - time.monotonic():.0f} s left")

    def _requests(self) -> Requests:
        self._prober.serve(_PLAIN)
        if self._prober.engine is None:
            reason = self._prober.why_not_serving
            raise Blocked(f"nothing to hunt in: this build does not serve a plain generated model. {reason}")
        schema = self._prober.engine.get("/openapi.json")
        requests = Requests(OpenApi(schema.json() if schema.is_success else {"paths": {}}), self._seed)
        if not requests.variations:
            raise Blocked("nothing to hunt in: this build's /openapi.json names no route that generates")
        self._prober.coverage.fields = len(requests.variations)
        return requests

    def _round(self, requests: Requests, progress: HuntProgress) -> None:
        on_gpu, key = self._build.platform != "cpu", f"{self._seed}-{progress.round}"
        size = _ON_GPU if on_gpu else _ON_CPU
        for model in draw(odd_models(on_gpu=on_gpu), size.models, key):
            self._try_setup(Launch(model), [PLAIN_REQUEST])
        places = range(progress.fields_tried, len(requests.variations))[: size.single_fields]
        for place in places:
            outcome = self._send(_PLAIN, requests.request([requests.variations[place]]))
            reply, coverage = outcome.reply, self._prober.coverage
            coverage.fields_tried = max(coverage.fields_tried, place + 1)
            if (
                reply
                and reply.status == 200
                and not outcome.fault
                and len(reply.text) < _LONGEST_MIXABLE_REPLY
            ):
                progress.accepted += [place] if requests.variations[place].field else []
        progress.fields_tried += len(places)
        mixtures = requests.mixtures(progress.accepted, size.mixtures, key)
        for request in mixtures:
            self._send(_PLAIN, request)
        for number in range(size.setups):
            self._next_options(progress, key, mixtures[number :: size.setups][:_REQUESTS_FOR_A_SETUP])
        progress.round += 1

    def _next_options(self, progress: HuntProgress, key: str, requests: list[Request]) -> None:
        if not progress.setups_left:
            options = accepted_options(self._build, self._hardware, lambda: self._prober.open().engines)
            progress.setups_left = combinations(options, key) or [{}]
            self._prober.coverage.options = len(options)
        self._try_options(progress.setups_left.pop(0), requests)

    def _try_options(self, flags: Flags, requests: list[Request]) -> None:
        if not self._try_setup(Launch(plain(), flags=flags), requests) and len(flags) > 1:
            # One option that is refused, or that turns generation off, must not hide what the others do.
            options, middle = [*flags.items()], len(flags) // 2
            for half in (options[:middle], options[middle:]):
                self._try_options(dict(half), requests)

    def _try_setup(self, launch: Launch, requests: Iterable[Request]) -> bool:
        """Return whether it generated an answer to any of them."""
        if self._steering.avoids(launch):
            self._prober.coverage.avoided += 1
            return False
        fault = self._prober.serve(launch)
        if fault:
            self._found(fault, launch)
        elif self._prober.engine:
            self._prober.coverage.note_served(launch)
        replies = [
            (request, self._send(launch, request).reply) for request in requests if self._prober.engine
        ]
        return any(
            reply and reply.status == 200 and "tokenize" not in request.path for request, reply in replies
        )

    def _send(self, launch: Launch, request: Request) -> RequestEffect:
        if self._steering.avoids(launch, request):
            self._prober.coverage.avoided += 1
            return RequestEffect()
        self._prober.serve(launch)
        outcome = self._prober.send(request) if self._prober.engine else RequestEffect()
        if outcome.fault:
            self._found(outcome.fault, launch)
        return outcome

    def _found(self, fault: Fault, launch: Launch) -> None:
        symptom = symptom_for(fault)
        if symptom is None:
            tally(self._prober.coverage.unexplained, fault.summary)
            return
        id = finding_id(fault, symptom)
        if fault.kind is FaultKind.HANG:
            id = self._steering.hang_id(id, launch, self._prober.history)
        self._steering.deaths[id] += 1
        if self._folder.has(id):
            return
        finding = Finding(
            id,
            "found",
            summary_of(fault),
            fault.kind.value,
            dict(cause_record(fault.cause)) if fault.cause else None,
            self._build.spec.label,
            self._hardware,
            self._seed,
            symptom.to_json(),
            Scenario({FIRST_ENGINE: launch}, suspects(self._prober.history)).to_json(),
        )
        finding.known = surely_known(fault, self._known)
        self._folder.save(finding)
        self._take_up(finding)
        if not finding.is_fatal:
            requests = sent_in(scenario_from_json(finding.scenario, {}))
            finding.similar = [*similar_triggers(fault, requests, self._known)]
            self._folder.save(finding)

    def _take_up(self, finding: Finding) -> None:
        if finding.state == "found":
            say(f"{finding.id}: {one_line(finding.summary, 160)}")
            self._confirmer.reduce(finding)
        if finding.is_fatal and finding.state != "not repeated":
            self._steering.learn(finding)
            self._confirmer.confirm([finding])

    def _own_findings(self) -> list[Finding]:
        here = (self._build.spec.label, self._hardware)
        return [finding for finding in self._folder.findings() if (finding.build, finding.hardware) == here]
