"""Tells the kinds of deployment file apart, and finds the one vLLM server in the file."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import webencodings

from pytest_vllm_repro.qualify.deployment.compose import compose_services
from pytest_vllm_repro.qualify.deployment.documents import yaml_documents
from pytest_vllm_repro.qualify.deployment.kubernetes import kubernetes_services
from pytest_vllm_repro.qualify.deployment.programs import servers_in, servers_of
from pytest_vllm_repro.qualify.deployment.service import TEXT_LIMITS, Context, PastLimit, Service
from pytest_vllm_repro.qualify.deployment.startup_log import is_log, logged_services
from pytest_vllm_repro.qualify.deployment.systemd import IS_A_UNIT, systemd_services
from pytest_vllm_repro.qualify.deployment.unknown import USE_THE_LOG, refusal
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import USUAL, Limits, decoded, read_bytes
from pytest_vllm_repro.support.redact import learn_secrets_in

_KINDS = "a compose file, a Kubernetes manifest, a script, a systemd unit or vLLM's --config file"
_LOG_LIMITS = Limits(size=100 << 20)
_YAML_START = re.compile(r"""\A(?:[ \t]*(?:#.*|---.*)?\n)*+\s*+(?:["']?[\w.-]+["']? *:(?:\s|$)|\{\s*")""")
_CONFIG_KEY = re.compile(r"[a-z][a-z\d]*(?:[-_.][a-z\d]+)*")


def read_service(source: str, wanted: str | None, context: Context) -> Service:
    """Return the one server that `source`, a path or a command, starts."""
    is_command = (
        not os.path.exists(source)
        and bool(re.search(r"\s", source.strip()))
        and bool(re.search(r"vllm|\.sh\b| run ", source))
    )
    label = "the command" if is_command else source
    try:
        if is_command:
            learn_secrets_in(source)
            servers = servers_in(source, "", Service(context, Path.cwd(), inherits_env=True), "sh", None)
        else:
            servers = _servers_in_file(Path(source), context)
        server = _chosen(servers, wanted, label)
        if server.problem:
            raise server.problem
    except BadInput as error:
        raise BadInput(str(error) if label in str(error) else f"{label}: {error}") from None
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else "a setting has the wrong form"
        raise BadInput(
            f"{label}: {problem}. `docker compose config` or `kubectl apply --dry-run=client` says where."
        ) from None
    return server


def _servers_in_file(given: Path, context: Context) -> list[Service]:
    data, path = read_bytes(given, _LOG_LIMITS), given.absolute()
    # A log may hold any bytes, so it is recognised before the stricter reading of the other kinds.
    text = webencodings.decode(data, "utf-8")[0].replace("\xa0", " ")
    is_yaml = bool(_YAML_START.match(text, 0, TEXT_LIMITS.size) or path.suffix in (".yml", ".yaml"))
    if not re.search(r"(?m)^(?:services|kind):", text[: USUAL.size]) and is_log(text):
        return _followed(logged_services(text, path, context))
    text = decoded(data, given, USUAL if is_yaml else TEXT_LIMITS)
    if is_yaml:
        return _followed(_in_yaml(text, path, context))
    learn_secrets_in(text)
    if IS_A_UNIT.match(text) or path.suffix == ".service":
        return _followed(systemd_services(text, path, context))
    return servers_in(text, "", Service(context, path.parent, inherits_env=True), str(path), None)


def _followed(services: Iterable[Service]) -> list[Service]:
    """Return the servers among `services`. One that cannot be read counts if it speaks of vLLM."""
    servers = []
    for service in services:
        try:
            if service.problem:
                raise service.problem
            servers += servers_of(service)
        except PastLimit:
            raise
        except BadInput as problem:
            if (
                "vllm"
                in " ".join(
                    [service.name, service.image or "", *service.entrypoint, *service.command, str(problem)]
                ).lower()
            ):
                servers.append(replace(service, problem=problem))
    return servers


def _chosen(found: list[Service], wanted: str | None, label: str) -> Service:
    # A loop, or both branches of a condition, can start the same server.
    distinct = {repr((s.name, s.image, s.command, s.env, s.workdir, s.written, s.problem)): s for s in found}
    if not (servers := list(distinct.values())):
        raise BadInput(
            f"{label} starts no vLLM server that can be read. Give {_KINDS}. If the image or another "
            f"program starts the server, give that command, or {USE_THE_LOG}."
        )
    names = [server.name for server in servers]
    names = [f"{name}-{at}" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]
    matching = [at for at, name in enumerate(names) if wanted in (None, name, *name.split("/"))]
    if len(matching) != 1:
        problem = "has several vLLM services" if matching else f"has no vLLM service {wanted}"
        choices = (
            f"{name} ({server.where})" if "line" in server.where else name
            for name, server in zip(names, servers, strict=True)
        )
        raise BadInput(f"{label} {problem}. Choose with --service: {', '.join(choices)}")
    return servers[matching[0]]


def _in_yaml(text: str, path: Path, context: Context) -> Iterator[Service]:
    documents = [document for document in yaml_documents(text, path) if isinstance(document, dict)]
    objects = [document for document in documents if "kind" in document]
    if any(item["kind"] == "Kustomization" for item in objects):
        raise refusal("it is a kustomization", "Give the output of `kubectl kustomize`")
    yield from kubernetes_services(objects, path.parent, context)
    for document in (document for document in documents if "kind" not in document):
        if "services" in document or "include" in document:
            yield from compose_services(document, path, context)
        elif _is_config(document):
            context.spend(size=len(text))
            words = ["serve", "--config", str(path)]
            yield Service(context, path.parent, entrypoint=["vllm"], command=words, written={str(path): text})
        elif len(documents) == 1:
            raise refusal(
                f"it starts no vLLM server, and is none of these: {_KINDS}",
                "If it holds a Helm chart's values, give the output of `helm template`",
            )


def _is_config(document: dict[object, object]) -> bool:
    """Return whether this is vLLM's config file, and not a chart's values, which have a `model` too."""
    names = [str(key) for key in document]
    is_chart = "image" in names or not all(map(_CONFIG_KEY.fullmatch, names))
    return not is_chart and (
        isinstance(document.get("model"), str) or any(re.search("[-_]", name) for name in names)
    )
