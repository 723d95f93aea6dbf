"""Keeps a hunt away from the deaths that it has seen, since each costs a restart."""

from collections import Counter
from collections.abc import Sequence

from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.hunt.confirm import sent_in
from pytest_vllm_repro.hunt.findings import Finding
from pytest_vllm_repro.hunt.requests import varied_fields
from pytest_vllm_repro.hunt.subjects import plain
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Request, Scenario, scenario_from_json

# Until then other values of the same fields are still sent, since they may fail for another cause.
_DEATHS_BEFORE_ANY_VALUE = 3


def _has_setup(launch: Launch, fatal: Scenario) -> bool:
    has_flags = all(launch.flags.get(name) == value for name, value in fatal.launch.flags.items())
    return has_flags and fatal.launch.model in (launch.model, plain())


class Steering:
    def __init__(self) -> None:
        self.deaths: Counter[str] = Counter()
        """The number of deaths, by the finding's id."""
        self._reduced: dict[str, Scenario] = {}

    def learn(self, finding: Finding) -> None:
        scenario = scenario_from_json(finding.scenario, {})
        if scenario.launch != Launch(plain()) or varied_fields(sent_in(scenario)[-1:]):
            self._reduced[finding.id] = scenario

    def hang_id(self, first_id: str, launch: Launch, requests: Sequence[Request]) -> str:
        """Return the id of the hang that needed no more than this one had, or else a new one.

        Hangs leave no cause, so they are told apart by their options and by the fields of their last request.
        """
        fields = varied_fields(requests[-1:])
        hangs = {id: fatal for id, fatal in self._reduced.items() if id.startswith("hang-")}
        for id, fatal in hangs.items():
            if _has_setup(launch, fatal) and varied_fields(sent_in(fatal)[-1:]) <= fields:
                return id
        return f"hang-{digest(first_id, sorted(launch.flags), sorted(fields))[:8]}" if hangs else first_id

    def avoids(self, launch: Launch, request: Request | None = None) -> bool:
        """Return whether the launch and the request have all that an earlier death needed."""
        return any(
            _has_setup(launch, fatal)
            and all(request and self._is_like(request, last, id) for last in sent_in(fatal)[-1:])
            for id, fatal in self._reduced.items()
        )

    def _is_like(self, request: Request, fatal: Request, id: str) -> bool:
        fields = varied_fields([fatal])
        return fields <= varied_fields([request]) and (
            self.deaths[id] >= _DEATHS_BEFORE_ANY_VALUE
            or all(request.body[name] == fatal.body[name] for name in fields if "." not in name)
        )
