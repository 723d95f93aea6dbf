"""Compose, Kubernetes, KServe, systemd and logs are read by their own rules."""

import json
import random
import re
import shlex
from dataclasses import replace

import pytest
import yaml

from pytest_vllm_repro.qualify.preparation import require_files
from pytest_vllm_repro.support.command_line import write_options
from pytest_vllm_repro.support.errors import BadInput

IMAGE = "vllm/vllm-openai:v0.25.1"
LOGGED = "(APIServer pid=7) INFO 07-01 10:00:00 [utils.py:233] "


def compose(**service):
    return yaml.safe_dump({"services": {"llm": {"image": IMAGE, **service}}})


def pod(*others, **container):
    spec = {"containers": [{"name": "vllm", "image": IMAGE, **container}]}
    return yaml.safe_dump_all([{"kind": "Pod", "metadata": {"name": "llm"}, "spec": spec}, *others])


def kserve(kind, name, **spec):
    return {"apiVersion": "serving.kserve.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


VARIABLE_FILES = {
    "compose.yaml": compose(command="org/m --seed ${SEED}", env_file="a.env", environment=["VLLM_UNSET"]),
    ".env": "ORG=ours\nFROM=file\nSEED=1\nCOPY=$FROM",
    "a.env": """
        VLLM_A=$ORG/${COPY} # why
        export VLLM_B='${ORG}'
        VLLM_C = "x\\t\\$ORG ${VLLM_A}" # why
        VLLM_D=a#b
        VLLM_E: ${NONE:-{"a": 1}}
    """,
}


def test_composes_files_of_variables(read_files, monkeypatch):
    monkeypatch.setenv("FROM", "shell")
    assert read_files(VARIABLE_FILES).env == {
        "VLLM_A": "ours/shell",
        "VLLM_B": "${ORG}",
        "VLLM_C": "x\t$ORG ours/shell",
        "VLLM_D": "a#b",
        "VLLM_E": '{"a": 1}',
    }


MERGED_FILES = {
    "compose.yaml": """
        services:
          llm:
            extends: {file: common/base.yaml, service: base}
            environment: {VLLM_B: off, VLLM_N: 0.50, VLLM_T: True}
            entrypoint: sleep
            command: org/old --enforce-eager
    """,
    "common/base.yaml": f"services: {{base: {{image: '{IMAGE}', environment: [VLLM_A=1], volumes: "
    f"['./t:/t']}}}}",
    "common/t/chat.jinja": "x",
    "compose.override.yml": """
        services:
          llm:
            environment: {VLLM_D: 12:30}
            entrypoint: !reset null
            command: [gpt2, --chat-template, /t/chat.jinja]
    """,
}


def test_composes_override_and_extends(read_files, tmp_path):
    deployment = read_files(MERGED_FILES)
    assert (deployment.model, deployment.merged_files) == ("gpt2", ["compose.override.yml"])
    assert deployment.flags == {"chat_template": f"{tmp_path}/common/t/chat.jinja"}
    assert deployment.env == {
        "VLLM_A": "1",
        "VLLM_B": "off",
        "VLLM_N": "0.5",
        "VLLM_T": "true",
        "VLLM_D": "12:30",
    }


def test_an_included_service_has_its_own_variables(read_files):
    files = {
        "all.yaml": "include: [llm/c.yaml]",
        "llm/c.yaml": compose(command="$MODEL"),
        "llm/.env": "MODEL=a/b",
    }
    assert read_files(files).model == "a/b"


def test_another_services_trouble_does_not_matter(read_files):
    services = {"db": {"image": "redis", "command": "a 'b"}, "llm": {"image": IMAGE, "command": "org/m"}}
    assert read_files({"c.yaml": yaml.safe_dump({"services": services})}).model == "org/m"


def test_kubernetes_expands_only_what_the_container_states(read_files):
    store = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"a": "$$x $(VLLM_B)"}}
    env = [
        {"name": "VLLM_A", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "a"}}},
        {"name": "VLLM_B", "value": "$$x"},
        {"name": "NCCL_DEBUG", "value": "OFF"},
    ]
    text = pod(store, args=["org/m"], env=env, resources={"limits": {"nvidia.com/mig-3g.40gb": 1}})
    deployment = read_files({"pod.yaml": text.replace("'OFF'", "OFF")})
    assert deployment.env == {"VLLM_A": "$$x $(VLLM_B)", "VLLM_B": "$x", "NCCL_DEBUG": "OFF"}
    assert deployment.gpus == "1"


def test_a_pod_that_kserve_rendered(read_files):
    script = (
        'if [ "$INFER_ROCE" = true ]; then export NCCL_IB_HCA=$(ls); fi\n'
        'eval "exec vllm serve org/m $MORE $@"'
    )
    env = [{"name": "MORE", "value": "--hf-overrides '{\"a\": 1}' --max-model-len 64"}]
    deployment = read_files(
        {"p.yaml": pod(command=["bash", "-c", script, "--"], args=["-pcp", "2"], env=env)}
    )
    assert (deployment.flags["hf_overrides"], deployment.devices, deployment.env) == ({"a": 1}, 2, {})


def test_a_unit_with_its_files(read_files, tmp_path):
    deployment = read_files(
        {
            "vllm@chat.service": f"""
                [Service]
                Environment=VLLM_GONE=1
                Environment=
                Environment=VLLM_A=unit "VLLM_B=50%% of it"
                EnvironmentFile={tmp_path}/%i.env
                ExecStart=/bin/false
            """,
            "vllm@.service.d/site.conf": """
                [Service]
                ExecStart=
                ExecStart=-/opt/vllm serve org/m \\
                # a comment does not end the command
                    --served-model-name ${VLLM_B} $OPTIONS $NOT_SET
            """,
            "chat.env": "VLLM_A='$file'\nexport VLLM_IGNORED=1\n"
            'OPTIONS="--seed 1 --hf-overrides \'{\\"a\\": 1}\'"',
        }
    )
    assert deployment.flags == {"served_model_name": "50% of it", "seed": 1, "hf_overrides": {"a": 1}}
    assert deployment.env == {"VLLM_A": "$file", "VLLM_B": "50% of it"}


def test_a_log_gives_its_last_start(read_files):
    starts = [
        f"{LOGGED}vLLM API server version 0.19.0\n{LOGGED}non-default args: {{'model': 'org/old'}}\n",
        f"{LOGGED}vLLM API server version 0.24.0\n{LOGGED}non-default args: {{'model_tag': 'org/m', "
        f"'port': 1, "
        "'api_key': '***', 'lora_modules': [LoRAModulePath(name='a', path='org/a', base_model_name=None)], "
        "'enable_prefix_caching': False}\n",
    ]
    deployment = read_files({"server.log": f"{LOGGED}Avg prompt throughput\n".join(starts) * 2})
    assert (deployment.model, deployment.version) == ("org/m", "0.24.0")
    assert deployment.flags == {
        "lora_modules": {"name": "a", "path": "org/a"},
        "enable_prefix_caching": False,
    }


def test_one_server_may_offload_its_cache(read_files):
    transfer = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}
    assert (
        read_files(f"vllm serve m --kv-transfer-config '{json.dumps(transfer)}'").flags["kv_transfer_config"]
        == transfer
    )


SERVICE = kserve("InferenceService", "chat", predictor={"model": {"runtime": "ours", "args": ["-tp", "4"]}})
UNIT = "[Service]\nEnvironment=N=1\n"
REFUSED = {
    "the ServingRuntime ours, which is not in the file": yaml.safe_dump(SERVICE),
    "comes from the cluster's templates": yaml.safe_dump(
        kserve("LLMInferenceService", "a", parallelism={"tensor": 4})
    ),
    "none is in the file": yaml.safe_dump(kserve("ServingRuntime", "a", containers=[{"image": IMAGE}])),
    "Compose ends its command at `&`": compose(command="org/m && true"),
    "helm template": "servingEngineSpec:\n  modelSpec:\n  - modelURL: org/m",
    "is a placeholder": pod(args=["org/m", "--seed", "{{ .Values.seed }}"]),
    "kubectl kustomize": "kind: Kustomization",
    "N may come from the ConfigMap c": pod(
        command=["sh", "-c", "vllm serve m -tp ${N:-1}"], envFrom=[{"configMapRef": {"name": "c"}}]
    ),
    "N may come from /absent": f"{UNIT}EnvironmentFile=/absent\nExecStart=vllm serve m -tp $N",
    "systemd fills in %i on line 3": f"{UNIT}ExecStart=vllm serve m --seed %i",
    "systemd ends a command at or before line 3": f"{UNIT}ExecStart=vllm serve m \\ \n  --seed 1",
    "without vLLM's `non-default args` line": f"{LOGGED}Avg prompt throughput",
    "cut off": f"{LOGGED}non-default args: {{'model': 'org/m', 'seed': 1",
    "does not spell out the value of --worker-cls": f"{LOGGED}non-default args: {{'worker_cls': <class "
    f"'a.B'>}}",
    "does not spell out the value of --eplb-config": f"{LOGGED}non-default args: {{'eplb_config': "
    f"A(b=1, c=<d e>)}}",
    "nested more than": "services: {llm: {extends: llm}}",
    "grows past 256 KiB": pod(env=[{"name": "A", "value": "x"}, *[{"name": "A", "value": "$(A)$(A)"}] * 40]),
}


@pytest.mark.parametrize(("message", "text"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_names_its_cause(read_files, message, text):
    with pytest.raises(BadInput, match=message):
        read_files({"deployment": text})


def test_a_file_of_variables_that_doubles_is_refused(read_files):
    with pytest.raises(BadInput, match="grows past 256 KiB"):
        read_files({"compose.yaml": compose(), ".env": "A=x\n" + "A=$A$A\n" * 40})


def random_launch(chance):
    def text():
        return "x" + "".join(chance.choices("ab 7'\"$#%\\*{},;:=&|()`~é-", k=chance.randrange(8))) + "z"

    flags = {
        "tensor_parallel_size": chance.choice([1, 2, 8]),
        "gpu_memory_utilization": 0.85,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "served_model_name": [text(), chance.choice(["3.10", "off", "010"])],
        "response_role": text(),
        "hf_overrides": {"rope": {"factor": 4.5, "kind": text()}, "layers": [1, 2]},
        "cudagraph_capture_sizes": [1, 2, 4],
        "seed": -1,
    }
    chosen = chance.sample(sorted(flags), chance.randrange(len(flags)))
    env = {f"VLLM_{letter}": chance.choice([text(), "0", "on"]) for letter in "AB"[: chance.randrange(3)]}
    return {name: flags[name] for name in chosen}, env


def forms_of(flags, env):
    """Yields the files of each form."""
    words = ["org/m", *write_options(flags)]
    line, pairs = shlex.join(words), [f"{name}={value}" for name, value in env.items()]
    exports = "".join(f"export {shlex.quote(pair)}\n" for pair in pairs)
    doubled = [word.replace("$", "$$") for word in words]
    listed = [{"name": name, "value": value.replace("$", "$$")} for name, value in env.items()]
    passed = shlex.join(word for pair in pairs for word in ("-e", pair))
    script = f"{exports}exec vllm serve {line}"

    def in_unit(word):
        return json.dumps(word.replace("%", "%%"), ensure_ascii=False)

    yield {"a.sh": script}
    yield {
        "b.sh": f'set -a\n. ./b.env\nA=({line})\nnohup vllm serve "${{A[@]}}" &',
        "b.env": "\n".join(f"{name}={shlex.quote(value)}" for name, value in env.items()),
    }
    yield {"c.sh": f"docker run --rm {passed} \\\n {IMAGE} {line}"}
    yield {"d.sh": f"sudo docker run --env-file d.env {IMAGE} --model {line}", "d.env": "\n".join(pairs)}
    yield {"e.sbatch": f"#!/bin/bash\n#SBATCH -G 8\nsrun env {shlex.join(pairs)} vllm serve {line}"}
    yield {"f.yaml": compose(command=doubled, environment=[pair.replace("$", "$$") for pair in pairs])}
    yield {"g.yaml": compose(command=line.replace("$", "$$"), env_file=[{"path": "d.env", "format": "raw"}])}
    yield {"h.yaml": compose(entrypoint=["sh", "-c", script.replace("$", "$$")])}
    yield {"i.yaml": pod(args=doubled, env=listed)}
    yield {"j.yaml": pod(command=["/bin/bash", "-c"], args=[script.replace("$", "$$")])}
    runtime = kserve(
        "ServingRuntime", "ours", containers=[{"image": IMAGE, "args": ["--model", "/mnt/models"]}]
    )
    model = {"runtime": "ours", "storageUri": "hf://org/m", "args": doubled[1:], "env": listed}
    yield {
        "k.yaml": yaml.safe_dump_all([runtime, kserve("InferenceService", "a", predictor={"model": model})])
    }
    unit = f"[Service]\nEnvironment={' '.join(map(in_unit, pairs))}\nExecStart=/bin/vllm serve "
    yield {"l.service": unit + " \\\n  ".join(map(in_unit, doubled))}
    yield {
        "m.sh": f"{exports}vllm serve --config m.yaml",
        "m.yaml": yaml.safe_dump({"model": "org/m", **flags}),
    }
    yield {"n.log": f"{LOGGED}non-default args: { {'model': 'org/m', **flags}!r}"}


@pytest.mark.parametrize("seed", range(20))
def test_a_launch_reads_back_from_every_form(read_files, seed):
    flags, env = random_launch(random.Random(seed))
    for files in forms_of(flags, env):
        deployment = read_files(files)
        found = deployment.flags | dict.fromkeys(deployment.switched_off, False)
        found.pop("config", None)
        if found.get("served_model_name") == "/mnt/models":
            del found["served_model_name"]
        assert (deployment.model, found) == ("org/m", flags), files
        assert deployment.env == ({} if "n.log" in files else env), files


def test_the_values_of_included_files_count_towards_the_limit(read_files):
    files = {"compose.yaml": "include: [a.yaml, a.yaml]\n" + compose(command="org/m")}
    assert read_files(files | {"a.yaml": f"x-a: [{'1,' * 3000}]"}).model == "org/m"
    with pytest.raises(BadInput, match="which is the limit"):
        read_files(files | {"a.yaml": f"x-a: [{'1,' * 30_000}]"})


FROM_A_MAP = {"name": "VLLM_A", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "a"}}}
ELSEWHERE = {
    "a.env, which does not exist. Copy it": compose(command="/ --seed 1", env_file="a.env"),
    "Secret s, which is not in the file": pod(args=["/"], envFrom=[{"secretRef": {"name": "s"}}]),
    "VLLM_A comes from the ConfigMap c. Export it": pod(args=["/"], env=[FROM_A_MAP]),
    "ConfigMap c, which": pod(
        command=["sh", "-c", "vllm serve /"], envFrom=[{"configMapRef": {"name": "c"}}]
    ),
    r"line \d.*COPY:/absent": f"{UNIT}EnvironmentFile=/absent\nExecStart=vllm serve /",
    "COPY:/also": f"{UNIT}EnvironmentFile=/also\nExecStart=docker run -e VLLM_A {IMAGE} /",
}


@pytest.mark.parametrize(("message", "text"), ELSEWHERE.items(), ids=ELSEWHERE)
def test_nothing_starts_without_the_servers_variables(read_files, tmp_path, message, text):
    deployment = read_files({"deploy": text}, model=str(tmp_path))
    assert any(re.match(f"missing .*{message}", line) for line in deployment.lines())
    with pytest.raises(BadInput, match=f"cannot be tried without .*{message}.*start-up log"):
        require_files(replace(deployment, missing={}), [])


def test_an_empty_secret_and_an_optional_file_are_enough(read_files, tmp_path):
    secret = {"kind": "Secret", "metadata": {"name": "s"}}
    for text in (
        pod(secret, args=["org/m"], envFrom=[{"secretRef": {"name": "s"}}]),
        compose(command="org/m", env_file=[{"path": "a.env", "required": False}]),
    ):
        assert not read_files({"deploy": text}).unread


def test_a_config_files_options_count_as_arguments(read_files):
    with pytest.raises(BadInput, match="over 2,000 arguments"):
        read_files({"config.yaml": "".join(f"option-{number}: 1\n" for number in range(1001))})
