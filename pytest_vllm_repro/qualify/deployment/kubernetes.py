"""The containers of Kubernetes manifests, in whatever kind of workload they lie."""

import base64
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_vllm_repro.qualify.deployment.documents import as_text
from pytest_vllm_repro.qualify.deployment.kserve import Workload, kserve_workloads
from pytest_vllm_repro.qualify.deployment.service import Context, Mount, Service, own_settings
from pytest_vllm_repro.qualify.deployment.unknown import unknown, unset
from pytest_vllm_repro.qualify.deployment.variables import interpolate
from pytest_vllm_repro.support.redact import learn_secret

Stores = Mapping[tuple[str, str], Mapping[str, str]]
"""The data of each ConfigMap and Secret, by kind and name."""

_READ = "name image command args env envFrom volumeMounts resources workingDir".split()
_GPU_RESOURCE = re.compile(r"/(?:gpu(?:\.shared)?$|mig-)")
_PLACEHOLDER = re.compile(r"\{\{-? *(?:\.|include |tpl |toYaml )[^{}]*\}\}")


def kubernetes_services(documents: list[Any], folder: Path, context: Context) -> Iterator[Service]:
    objects = [item for document in documents for item in document.get("items") or [document]]
    stores = {
        (item["kind"], item["metadata"]["name"]): _data(item)
        for item in objects
        if item["kind"] in ("ConfigMap", "Secret")
    }
    for workload in [*kserve_workloads(objects), *_workloads(objects)]:
        service = Service(context, folder, workload.name, in_container=True, problem=workload.problem)
        _fill_in(service, workload, stores)
        yield service


def _data(store: Mapping[str, Any]) -> dict[str, str]:
    data = {key: as_text(value) for key, value in (store.get("data") or {}).items()}
    if store["kind"] == "Secret":
        stated = {key: as_text(value) for key, value in (store.get("stringData") or {}).items()}
        for key, encoded in data.items():
            learn_secret(encoded)
            try:
                data[key] = base64.b64decode(encoded).decode()
            except ValueError:
                data[key] = unknown(f"it comes from the Secret {store['metadata']['name']}, as no text")
        for value in (data := data | stated).values():
            learn_secret(value.strip())
    return data


def _workloads(objects: list[Any]) -> Iterator[Workload]:
    for item in objects:
        if "serving.kserve.io" not in as_text(item.get("apiVersion")):
            name = (item.get("metadata") or {}).get("name") or item["kind"]
            containers = [
                (pod, container) for pod in _pods(item.get("spec")) for container in pod["containers"]
            ]
            for pod, container in containers:
                yield Workload(f"{name}/{container.get('name')}" if containers[1:] else name, container, pod)


def _pods(data: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(data, dict) and isinstance(data.get("containers"), list):
        yield data
    elif isinstance(data, dict | list):
        for value in data.values() if isinstance(data, dict) else data:
            yield from _pods(value)


def _fill_in(service: Service, workload: Workload, stores: Stores) -> None:
    container, pod = workload.container, workload.pod
    service.image, service.workdir = (
        _expanded(container.get("image", ""), service),
        as_text(container.get("workingDir")),
    )
    for source in container.get("envFrom") or ():
        kind, reference = (
            ("ConfigMap", source["configMapRef"])
            if "configMapRef" in source
            else ("Secret", source["secretRef"])
        )
        if (data := stores.get((kind, reference["name"]))) is not None:
            service.env |= {source.get("prefix", "") + key: text for key, text in data.items()}
        else:
            service.lack_variables(
                f"the {kind} {reference['name']}, which is not in the file",
                f"Add the {kind} to the file, with no data if it holds only credentials",
            )
    for variable in container.get("env") or ():
        if "valueFrom" in variable:
            service.env[variable["name"]] = _referenced(variable, stores)
        else:
            service.env[variable["name"]] = _expanded(as_text(variable.get("value")), service)
    command, args = ([as_text(word) for word in container.get(key) or ()] for key in ("command", "args"))
    is_script = any(
        re.fullmatch(r"-[a-z]*c[a-z]*", word) and word not in ("-cc", "-sc", "-ac")
        for word in [*command, *args][:4]
    )
    service.entrypoint, service.command = (
        [_expanded(word, service, is_script) for word in words] for words in (command, args)
    )
    volumes = {volume["name"]: volume for volume in pod.get("volumes") or ()}
    service.mounts = [
        *workload.mounts,
        *(
            _mount(mount, volumes.get(mount["name"], {}), stores)
            for mount in container.get("volumeMounts") or ()
        ),
    ]
    resources = container.get("resources") or {}
    wishes = (resources.get("requests") or {}) | (resources.get("limits") or {})
    counts = (count for key, count in wishes.items() if _GPU_RESOURCE.search(key))
    service.gpus = next((_expanded(as_text(count), service) for count in counts), None)
    service.left_out += own_settings(
        [key for key in container if key not in _READ] + [*pod.keys() & {"initContainers"}]
    )


def _referenced(variable: Mapping[str, Any], stores: Stores) -> str:
    origin = "the cluster"
    for kind, field in (("ConfigMap", "configMapKeyRef"), ("Secret", "secretKeyRef")):
        if key := variable["valueFrom"].get(field):
            if key["key"] in (data := stores.get((kind, key["name"]), {})):
                return data[key["key"]]
            origin = f"the {kind} {key['name']}"
    return os.environ.get(variable["name"], unknown(f"the variable {variable['name']} comes from {origin}"))


def _expanded(text: str, service: Service, is_script: bool = False) -> str:
    """Fill in `$(NAME)`. Kubernetes leaves other names alone: in a script, `$(hostname)` is the shell's."""
    size = len(text)

    def value_of(found: re.Match[str]) -> str:
        nonlocal size
        if found[0] == "$$" or not (name := found[1]):
            # Outside a script, `${NAME}` awaits envsubst.
            value = (
                "$"
                if found[0] == "$$"
                else found[0]
                if is_script
                else interpolate(found[0], os.environ, service.context)
            )
        else:
            value = service.env.get(name, os.environ.get(name, unset(name)) if name.isupper() else found[0])
        size += len(value)
        service.context.spend(0.1 + len(value) / 1000, size=size)
        return value

    text = _PLACEHOLDER.sub(
        lambda found: unknown(f"{found[0]} is a placeholder, which `helm template` fills"), text
    )
    return re.sub(r"\$\$|\$\(([\w.-]+)\)|\$\{\w+(?::?-[^{}]*)?\}", value_of, text)


def _mount(mount: Mapping[str, Any], volume: Mapping[str, Any], stores: Stores) -> Mount:
    target, part = mount["mountPath"], as_text(mount.get("subPath"))
    if "subPathExpr" in mount:
        return Mount(target, origin=f"a part of the volume {mount['name']} that the cluster chooses")
    if "hostPath" in volume:
        return Mount(target, Path(volume["hostPath"]["path"], part))
    source = volume.get("configMap") or {}
    data = stores.get(("ConfigMap", source.get("name", "")), {})
    paths = {item["key"]: item["path"] for item in source.get("items") or ()} or {key: key for key in data}
    files = {path: data[key] for key, path in paths.items() if key in data}
    if part:
        files = {"": files[part]} if part in files else {}
    kind = next((key for key in volume if key != "name"), "cluster's")
    return Mount(target, origin=f"the {kind} volume {mount['name']}", files=files)
