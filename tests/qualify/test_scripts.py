"""Scripts are followed as Bash runs them, or refused with the line."""

import random
import subprocess
from pathlib import Path

import pytest

from pytest_vllm_repro.qualify.deployment.reader import read_service
from pytest_vllm_repro.qualify.deployment.service import Context
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown
from pytest_vllm_repro.support.errors import BadInput

SERVE = "vllm serve org/m -tp 2"
# Each starts org/m on two devices with VLLM_A=1.
SAME = {
    "a function": f'main() {{ local n=$1; VLLM_A=1 exec vllm serve org/m -tp "$n"; }}\n'
    f'log() {{ echo "$@"; }}\n'
    f'log "{SERVE}"\nmain 2',
    "a chain": f"pip install x && export VLLM_A=1 && {SERVE}",
    "a guard": f"nvidia-smi || {{ echo no; exit 1; }}\nexport VLLM_A=1\n"
    f"if ! curl -s localhost; then {SERVE}; fi",
    "a default by test": 'if [ -z "$N" ]; then N=2; fi\n[[ $N -gt 1 ]] && export VLLM_A=1\n'
    "vllm serve org/m -tp $N",
    "a case": 'case "${SIZE:-big}" in small|tiny) N=1;; b*) N=2;; *) exit 1;; esac\n'
    "VLLM_A=1 vllm serve org/m -tp $N",
    "options that nobody gave": "N=2\nwhile [[ $# -gt 0 ]]; do case $1 in -n) N=$2; shift 2;; *) exit;; "
    "esac; done\n"
    "VLLM_A=1 vllm serve org/m -tp $N",
    "a restart loop": f"export VLLM_A=1; n=0\nwhile true; do {SERVE}; n=$((n+1)); sleep 5; done",
    "a subshell": f"export VLLM_A=1\n(export VLLM_A=2)\n{SERVE}",
    "a redirection in the middle": "VLLM_A=1 vllm serve org/m >log 2>&1 -tp 2",
    "eval": 'C="vllm serve org/m"; C="$C -tp 2"; eval "VLLM_A=1 $C"',
    "an activated environment": f'eval "$(conda shell.bash hook)"\nsource ~/venv/bin/activate\n'
    f"VLLM_A=1 {SERVE}",
    "a written config": "N=2\ncat >c.yaml <<EOF\n  model: org/m\n  tensor-parallel-size: $N\nEOF\n"
    "VLLM_A=1 vllm serve --config c.yaml",
    "wrappers": f"export VLLM_A=1\nsudo -Eu me nice -n 5 taskset -c 0-7 stdbuf -oL uv run --with x {SERVE} &",
    "sudo's own variables": f"export VLLM_B=1\nsudo VLLM_A=1 {SERVE}",
    "a nested shell": f"nohup bash -lc 'VLLM_A=$1 {SERVE}' sh 1 &",
    "an unknown Python": "VLLM_A=1 $PYTHON -m vllm.entrypoints.openai.api_server --model org/m -tp 2",
    "a container's id": 'ID=$(docker run -d -eVLLM_A=1 -e UNSET "vllm/vllm-openai:$TAG" org/m -tp 2)',
    "a mirrored image": "podman run --env=VLLM_A=1 corp/ai/vllm:v0.24.0 org/m -tp 2",
    "a container's shell": f"docker run -e VLLM_A=0 --entrypoint bash any -c 'VLLM_A=$((VLLM_A + 1)) "
    f"{SERVE}'",
    "Slurm": f"#SBATCH --gres=gpu:h100:2\ncd $SLURM_SUBMIT_DIR\nexport APPTAINERENV_VLLM_A=1 VLLM_B=1\n"
    f"srun -N1 -l singularity exec -e --nv a.sif {SERVE}",
    "a prompt": f"$ export VLLM_A=1\n$ {SERVE}",
}


@pytest.mark.parametrize("script", SAME.values(), ids=SAME)
def test_a_script_is_followed(read_files, script):
    deployment = read_files(script)
    assert (deployment.model, deployment.args, deployment.env) == (
        "org/m",
        ["--tensor-parallel-size", "2"],
        {"VLLM_A": "1"},
    )


def test_settings_and_scripts_are_found_beside_the_script(read_files):
    deployment = read_files(
        {
            "ops/start.sh": """
                DIR="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
                [ -f "$DIR/absent.env" ] && . "$DIR/absent.env"
                set -o allexport; . "$DIR/site.env"; set +o allexport
                docker run --env-file "$DIR/docker.env" -e VLLM_A -v "$DIR/in:/in" \\
                    --entrypoint /in/run.sh x --seed 3
            """,
            "ops/site.env": "VLLM_A=1",
            "ops/docker.env": 'VLLM_B="a" # b',
            "ops/in/run.sh": 'cd /in; exec vllm serve org/m --config c.yaml "$@"',
            "ops/in/c.yaml": "max_model_len: 64",
        }
    )
    assert deployment.flags == {"max_model_len": 64, "seed": 3}
    assert deployment.env == {"VLLM_A": "1", "VLLM_B": '"a" # b'}


def test_what_was_assumed_is_said(read_files, monkeypatch):
    script = 'N=1\n[ -n "$BIG" ] && N=8\nvllm serve org/m -tp $N --seed ${SEED:-0}'
    assert read_files(script).left_out == ["what depends on BIG, SEED: not set here"]
    monkeypatch.setenv("BIG", "1")
    assert read_files(script).devices == 8


REFUSED = {
    "nvidia-smi || export VLLM_A=1\nSERVE": "a condition on line 1 sets VLLM_A",
    "nvidia-smi && export VLLM_A\nVLLM_A=1\nSERVE": "a condition on line 1 sets VLLM_A",
    "setenv VLLM_A 1\nSERVE": "line 1 may set a variable",
    "set VLLM_A=1\nSERVE": "line 1 sets a variable as another shell",
    "A=1\nserve:\n\tSERVE": "line 2 may set a variable",
    "#!/usr/bin/fish\nSERVE": "not a Bash script",
    "SERVE \u2013seed 1": "typographic dash",
    "A=(); grep -q x y && A+=(--enforce-eager)\nSERVE ${A[@]}": "a condition on line 1 sets A",
    "source /etc/profile.d/serving.sh\nSERVE": "line 1 reads a file of settings, but this host lacks",
    "source absent.env\nSERVE": "line 1 reads a file of settings, but this host lacks",
    "export $(grep -v '^#' .env | xargs)\nSERVE": "line 1 sets variables whose names are not known",
    'eval "$(our-settings)"\nSERVE': "runs text that is not known",
    "read N < file\nSERVE --seed $N": "`read` computes it on line 1",
    'SERVE "$@"': "line 1 passes on the script's own arguments",
    "SERVE --port $PORT $MORE": "the variable MORE on line 1 is not set",
    "SERVE --api-key $KEY $MORE": "the variable MORE on line 1 is not set",
    "SERVE --seed ${SLURM_PROCID:-0}": "gets its value when the script runs",
    "SERVE --tokenizer /models/snapshots/*": "the shell computes it on line 1",
    'SERVE --hf-overrides {"a":1,"b":2}': "the shell computes it on line 1",
    "touch c.yaml; sed -i s/a/b/ c.yaml\nSERVE --config c.yaml": "`sed` on line 1 may change it",
    "SERVE \\\n  # --seed 1 \\\n  --enforce-eager": "line 3 begins with an option",
    "SERVE \\ \n  --enforce-eager": "line 2 begins with an option",
    "tmux new -d 'SERVE'": "line 1 starts the server through `tmux`",
    "$LAUNCHER SERVE": "the variable LAUNCHER on line 1 is not set",
    "ssh gpu <<EOF\nSERVE\nEOF": "line 1 hands the server's command to `ssh`",
    "docker run $OPTIONS vllm/vllm-openai:v0.24.0 org/m": "the variable OPTIONS on line 1 is not set",
    "docker run --new-switch vllm/vllm-openai:v0.24.0 org/m": "image on line 1 is not clear",
    "docker run --env-file absent vllm/vllm-openai org/m": "this host lacks",
    "if nvidia-smi; then SERVE; else\nSERVE --seed 1; fi": r"vllm-1 \(line 1\), vllm-2 \(line 2\)",
    "SERVE -n 2": "--nnodes makes this server one of several",
    "SERVE --config=c.yaml": "does not read the file",
    "A=x\n" + "A=$A$A\n" * 60 + "SERVE": "grows past 256 KiB",
    "A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60 + "SERVE": "which is the limit",
    "f() { f; }; f; SERVE": "nested more than",
    "source start.sh; SERVE": "nested more than",
    "f0() { :; }\n"
    + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(20))
    + "f20; SERVE": "10,000 steps",
    "echo " + "$(echo " * 3000 + ")" * 3000: "which is the limit",
    "#" * 300_000: "larger than 256 KiB",
}


@pytest.mark.parametrize(("script", "message"), REFUSED.items(), ids=[script[:30] for script in REFUSED])
def test_what_could_reach_the_server_unread_is_refused(read_files, script, message):
    with pytest.raises(BadInput, match=message):
        read_files(script.replace("SERVE", SERVE))


def random_script(chance):
    names = ["VLLM_A", "VLLM_B", "VLLM_C"]

    def part():
        name, other = chance.choice(names), chance.choice(names)
        forms = [
            *("x", "7", "a/b.c", "é", "'p $q'", '"r  s"', '""', r"\$", r"t\ u", r"$'\t'", '"\\"v\\\\"', "#"),
            *(f"${name}", f"${{{name}}}", f'"${name}"', f'"<${name}${other}>"', f"${{#{name}}}"),
            *(
                f"${{{name}:-d e}}",
                f'"${{{name}:-"${other}" f}}"',
                f"${{{name}:+-g ${other}}}",
                f"${{{name}-'h i'}}",
            ),
            *(
                f"${{{name}:=j}}",
                f"${{{name}##*/}}",
                f"${{{name}%.*}}",
                f"${{{name}//x/y}}",
                f"${{{name}^^}}",
            ),
            *(
                '"${L[@]}"',
                "${L[*]}",
                "${#L[@]}",
                '"${L[1]}"',
                "$((3 * (2 - 9) / 2))",
                f'$(echo "${name}" k)',
                '"$1"',
            ),
        ]
        return chance.choice(forms)

    def word():
        return (
            "w" * chance.randrange(2) + "".join(part() for _ in range(chance.randint(1, 3))).lstrip("#")
            or "w"
        )

    def test():
        name = chance.choice(names)
        tests = [
            f'[ -n "${name}" ]',
            f'[ "${name}" = x ]',
            f"[[ ${name} == *x* || -z ${name} ]]",
            "true",
            "false",
        ]
        return chance.choice([*tests, f'! test -z "${name}"', "coin", "(( 2 > 1 ))"])

    def statement(depth):
        name = chance.choice(names)
        simple = [
            *(
                f"{name}={word()}",
                f"{name}+={word()}",
                f"export {name}={word()}",
                f"export {name}",
                f"unset {name}",
            ),
            *(f"declare -x {name}={word()}", f"export -n {name}", "set -a", "set +a", f": {word()}", "shift"),
            *(f"{name}=1 N=2", "true | true | true", f"N=1 {name}={word()}"),
            *(f"L=({word()} # note\n {word()})", f"L+=({word()})", f"set -- {word()} z", f"{name}=1 true"),
        ]
        if depth == 0 or chance.random() < 0.5:
            return chance.choice(simple)
        one, two = statement(depth - 1), statement(depth - 1)
        return chance.choice(
            [
                f"{test()} && {one}",
                f"{test()} && {test()} || {one}",
                f"if {test()}; then {one}; elif {test()}; then :; else {two}; fi",
                f"for {name} in {word()} y; do {one}; {test()} && break; {two}; done",
                f'case "${name}" in x|"") {one};; *7*) {two};; esac',
                f"f{depth}() {{ local {name}={word()}; {one}; {test()} && return; {two}; }}; f{depth} "
                f"{word()}",
                f"( {one} )",
                f"{{ {one}; {two}; }} >/dev/null",
            ]
        )

    lines = ["VLLM_A=x; VLLM_B='a/b.c  7'; VLLM_C=; L=(); set -- 1", *(statement(2) for _ in range(5))]
    prefix = chance.choice(["", f"VLLM_C={word()} ", "nohup ", 'env "VLLM_B=$VLLM_A" '])
    return "\n".join([*lines, f"{prefix}vllm serve {word()} \\\n  {word()} `# why` {word()}"])


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_read_is_what_bash_does(read_files, tmp_path, seed):
    programs = {"vllm": 'printf "%s\\0" "$@"; printf "\\1"; /usr/bin/env -0', "coin": f"exit {seed % 2}"}
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name).chmod(0o755)
    chance, compared = random.Random(seed), 0
    for _ in range(60):
        Path("start.sh").write_text(script := random_script(chance))
        try:
            server = read_service("start.sh", None, Context())
        except BadInput:
            continue
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "LC_ALL": "C.UTF-8"}
        ran = subprocess.run(
            ["bash", "start.sh"], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        words, variables = (part.split("\0")[:-1] for part in ran.stdout.split("\1"))
        real = dict(entry.split("=", 1) for entry in variables if entry.startswith("VLLM_"))
        for name in ("VLLM_A", "VLLM_B", "VLLM_C"):
            assert is_unknown(server.env.get(name, "")) or server.env.get(name) == real.get(name), script
        if not any(map(is_unknown, server.command)):
            assert server.command == words[1:], script
            compared += 1
    assert compared > 20
