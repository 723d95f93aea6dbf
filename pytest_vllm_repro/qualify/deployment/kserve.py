"""The container that KServe makes of an InferenceService and its ServingRuntime."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_vllm_repro.qualify.deployment.documents import as_text
from pytest_vllm_repro.qualify.deployment.service import Mount
from pytest_vllm_repro.qualify.deployment.unknown import refusal
from pytest_vllm_repro.scenario.given_files import with_texts
from pytest_vllm_repro.support.errors import BadInput

Spec = Mapping[str, Any]

_MODEL_PATH = "/mnt/models"
_OF_THE_MODEL = ("runtime", "modelFormat", "storageUri", "storage", "protocolVersion", "name")
# A strategic merge joins these lists by that key. It replaces any other list.
_MERGE_KEYS = {"env": "name", "volumeMounts": "mountPath"}
_GIVE_THE_POD = "Give the output of `kubectl get pod POD -o yaml`"


class Workload(NamedTuple):
    name: str
    container: Spec
    pod: Spec
    mounts: Sequence[Mount] = ()
    problem: BadInput | None = None


def kserve_workloads(objects: list[Any]) -> Iterator[Workload]:
    own = [item for item in objects if "serving.kserve.io" in as_text(item.get("apiVersion"))]
    runtimes = {
        item["metadata"]["name"]: item["spec"] for item in own if item["kind"].endswith("ServingRuntime")
    }
    services = [item for item in own if item["kind"].endswith("InferenceService")]
    for service in services:
        if service["kind"] == "InferenceService":
            yield from _predictor(service, runtimes)
        else:
            name = service["metadata"]["name"]
            yield _refused(
                name, f"the command of the {service['kind']} {name} comes from the cluster's templates"
            )
    for name in () if services else runtimes:
        problem = f"an InferenceService adds its flags to the ServingRuntime {name}, and none is in the file"
        yield _refused(name, problem, "Join the two into one file with a line of ---")


def _refused(name: str, problem: str, fix: str = _GIVE_THE_POD) -> Workload:
    return Workload(name, {"image": "vllm"}, {}, problem=refusal(problem, fix))


def _predictor(service: Spec, runtimes: Mapping[str, Spec]) -> Iterator[Workload]:
    metadata, predictor = service["metadata"], service["spec"]["predictor"]
    name, model = metadata["name"], predictor.get("model") or {}
    if "workerSpec" in predictor:
        yield _refused(
            name, f"{name} runs on several nodes, and qualify runs one server", "Leave out workerSpec"
        )
    elif not model:
        for container in predictor.get("containers") or ():
            uris = [
                as_text(entry.get("value"))
                for entry in container.get("env") or ()
                if entry["name"] == "STORAGE_URI"
            ]
            yield Workload(name, container, predictor, [_storage(uri) for uri in uris])
    elif (runtime := _runtime_for(model, runtimes)) is None:
        wanted = f"the ServingRuntime {model.get('runtime', 'that the cluster chooses')}"
        fix = "Add the output of `kubectl get servingruntime NAME -o yaml` after a line of ---"
        yield _refused(name, f"{name} takes its command from {wanted}, which is not in the file", fix)
    else:
        base = next(
            (entry for entry in runtime["containers"] if entry.get("name") == "kserve-container"),
            runtime["containers"][0],
        )
        container = _merged(base, {key: value for key, value in model.items() if key not in _OF_THE_MODEL})
        container["args"] = [*(base.get("args") or ()), *(model.get("args") or ())]
        container = with_texts(container, lambda text: _with_metadata(text, metadata))
        pod = {"volumes": [*(runtime.get("volumes") or ()), *(predictor.get("volumes") or ())]}
        yield Workload(name, container, pod, [_storage(as_text(model.get("storageUri")))])


def _runtime_for(model: Spec, runtimes: Mapping[str, Spec]) -> Spec | None:
    """Return the named runtime, or else the one that offers itself for the model's format."""
    if "runtime" in model:
        return runtimes.get(model["runtime"])
    wanted = (model.get("modelFormat") or {}).get("name")
    offers = [
        runtime
        for runtime in runtimes.values()
        for offer in runtime.get("supportedModelFormats") or ()
        if offer.get("name") == wanted and as_text(offer.get("autoSelect")).lower() == "true"
    ]
    return offers[0] if len(offers) == 1 else None


def _merged(base: Spec, over: Spec) -> dict[str, Any]:
    merged = dict(base)
    for name, value in over.items():
        if key := _MERGE_KEYS.get(name):
            merged[name] = list(
                {entry[key]: entry for entry in [*(base.get(name) or ()), *(value or ())]}.values()
            )
        elif value is not None:
            merged[name] = _merged(base.get(name) or {}, value) if isinstance(value, dict) else value
    return merged


def _with_metadata(text: str, metadata: Spec) -> str:
    """Fill in `{{.Name}}`, `{{.Namespace}}`, `{{.Labels.x}}` and `{{.Annotations.x}}`."""

    def value_of(found: re.Match[str]) -> str:
        value = metadata.get(found[1].lower())
        value = (value or {}).get(found[2]) if found[2] else value
        return value if isinstance(value, str) else found[0]

    return re.sub(r"\{\{ *\.(\w+)(?:\.(\w+))? *\}\}", value_of, text)


def _storage(uri: str) -> Mount:
    hub = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)", uri)
    return Mount(_MODEL_PATH, origin=f"the storage {uri}".strip(), hub_model=hub[1] if hub else None)
