"""A private Ray cluster's forked workers, and when it may serve more than one test."""

import textwrap

import pytest

from tests.standin import add_package, make_build

SERVING = """
pytestmark = pytest.mark.gpu(count=2, cpu=True)

@pytest.fixture
def serve(vllm_serve, vllm_cluster):
    def serve(nodes=2, start="ray", **env):
        serve.cluster = vllm_cluster(nodes)
        return vllm_serve(MODEL, cluster=serve.cluster, env={"STANDIN_START": start, **env})

    return serve
"""


@pytest.fixture(scope="module")
def with_ray(tmp_path_factory):
    folder = make_build(tmp_path_factory.mktemp("with-ray"), "0.19.0+cpu")
    add_package(next(folder.glob("lib/*/site-packages")), "ray", "2.54.1")
    return folder


@pytest.fixture
def run(run_cases, with_ray):
    return lambda source, *options: run_cases(
        SERVING + textwrap.dedent(source), f"--vllm={with_ray}", *options, builds=()
    )


def heads(ran, name):
    """The node behind each worker log in a test's evidence."""
    return [log.read_text() for log in sorted(ran.evidence(name).glob("ray-1/worker-*"))]


TWO_TESTS = """
    def test_first(serve):
        serve()

    def test_second(serve):
        serve()
"""


def test_a_cluster_serves_the_next_test_with_nothing_of_the_last(run):
    ran = run(
        """
        @pytest.mark.bug(BUG)
        def test_crashes(serve):
            serve().complete("crash")

        def test_without_ray(vllm_serve):
            vllm_serve(MODEL)

        @pytest.mark.needs_vllm(">=99")
        def test_skipped(serve): ...

        def test_next(serve):
            serve()

        def test_other_shape(serve):
            serve(nodes=1)
        """,
        "--vllm-warm",
    )
    assert (ran.verdicts["test_crashes"], ran.verdicts["test_next"]) == ("reproduced", "clean")
    [head] = heads(ran, "test_crashes")
    assert heads(ran, "test_next") == [head] != heads(ran, "test_other_shape")
    reused = [record["test"] for record in ran.records if "earlier test" in str(record["notes"])]
    assert reused == ["test_case.py::test_next"]
    assert "KeyError" not in (ran.evidence("test_next") / "engine-1" / "engine.log").read_text()
    assert "ray-1-node-1" in (ran.evidence("test_next") / "repro.sh").read_text()


def test_workers_of_all_clusters_are_forked_from_one_fork_server(run):
    ran = run(TWO_TESTS + "\n    def test_other_shape(serve):\n        serve(nodes=1)\n", "--vllm-warm")
    assert set(ran.verdicts.values()) == {"clean"}
    assert all("a forked worker" in heads(ran, name)[0] for name in ran.verdicts)
    # The engines have one of their own, for the stand-in's variable.
    assert ran.result.stdout.str().count("for warm starts") == 2
    assert "py_executable" not in (ran.evidence("test_first") / "repro.sh").read_text()


def test_a_worker_with_a_setting_for_the_loader_starts_cold_and_the_record_says_why(run):
    ran = run(
        """
        def test_tuned(serve):
            serve(STANDIN_WORKER='{"MALLOC_ARENA_MAX": "1"}')

        def test_plain(serve):
            serve(STANDIN_WORKER='{"VLLM_LATER": "1", "CUDA_VISIBLE_DEVICES": "1"}')
        """,
        "--vllm-warm",
    )
    assert "a cold worker" in heads(ran, "test_tuned")[0]
    assert "a Ray worker starts cold: it needs MALLOC_ARENA_MAX" in str(ran["test_tuned"]["notes"])
    assert "a forked worker" in heads(ran, "test_plain")[0]
    assert "starts cold" not in str(ran["test_plain"]["notes"])


def test_the_death_of_a_forked_worker_is_judged_as_that_of_a_cold_one(run):
    source = """
        import os, re, time

        @pytest.mark.bug(BUG)
        def test_killed(serve):
            engine = serve()
            os.kill(int(re.search(r"worker's pid is (\\d+)", engine.log)[1]), 9)
            time.sleep(0.5)
            engine.complete("Hello")
    """
    ran = run(source, "--vllm-warm")
    [attempt] = ran.results.rglob("warm-attempt/ray-1/worker-*")
    assert "a forked worker" in attempt.read_text()
    killed = "RayWorkerWrapper"
    assert killed in ran["test_killed"]["reason"]
    assert any("retried cold" in note and killed in note for note in ran["test_killed"]["notes"])


def test_a_plain_run_starts_a_cluster_for_each_test(run):
    ran = run(TWO_TESTS)
    assert heads(ran, "test_first") != heads(ran, "test_second")
    assert ran["test_second"]["start"] == "cold"
    assert "a cold worker" in heads(ran, "test_second")[0]


def test_each_trial_has_a_cluster_of_its_own(run):
    """Ray's placement goes by node ids, so trials on one cluster would not be independent."""
    ran = run(TWO_TESTS, "--vllm-warm", "--vllm-trials=2")
    assert len({log.read_text() for log in ran.results.rglob("worker-*")}) == 4


@pytest.mark.parametrize(
    ("body", "verdict"),
    [("serve(start='ray:600')", "clean"), ("serve().complete('hang')", "reproduced")],
    ids=["a worker lingers", "a hang"],
)
def test_a_cluster_in_doubt_is_replaced(run, body, verdict):
    ran = run(
        f"""
        @pytest.mark.bug(Bug(id="hang", title="It hangs", url="https://example.org/2", symptom=Hang()))
        def test_first(serve):
            {body}

        def test_second(serve):
            serve()
        """,
        *("--vllm-warm", "--vllm-hang-timeout=2"),
    )
    assert ran.verdicts == {"test_first": verdict, "test_second": "clean"}
    assert heads(ran, "test_first") != heads(ran, "test_second")
    assert "retried" not in str(ran["test_second"]["notes"])


def test_a_failure_on_a_used_cluster_is_retried_on_a_new_one(run):
    ran = run(
        """
        used = []

        def test_first(serve):
            serve()
            used.append(serve.cluster)

        def test_second(serve):
            serve()
            assert serve.cluster not in used
        """,
        "--vllm-warm",
    )
    assert (ran.verdicts["test_second"], ran["test_second"]["start"]) == ("clean", "cold")
    assert "retried cold" in str(ran["test_second"]["notes"])
