"""Probes of CUDA graphs, as CUDA documents them. They are run like those in `probes.py`."""

import contextlib

import probes
import torch


@contextlib.contextmanager
def capturing():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield graph


def numbers():
    return torch.arange(4.0, device="cuda")


def probe_a_capture_runs_nothing_and_each_replay_does():
    x, seen = numbers(), []
    with capturing() as graph:
        x.add_(1)
    for _ in range(3):
        seen.append(x[0].item())
        graph.replay()
    return seen


def probe_every_kind_of_work_is_replayed_in_order():
    x, places, pinned = numbers(), torch.zeros(4, device="cuda"), torch.zeros(4).pin_memory()
    probes.fill[(1,)](places, 0, 4, 4)
    (x[None] @ x[:, None]).item()  # cuBLAS cannot be set up inside a capture.
    with capturing() as graph:
        x.copy_(pinned, non_blocking=True)
        places.zero_()
        probes.fill[(1,)](places, 0, 3, 4)
        total = (x * 2)[None] @ places.clone()[:, None]
    pinned.copy_(torch.tensor([1.0, 10, 100, 1000]))
    graph.replay()
    return total.item()


def probe_a_scalar_is_frozen():
    x, factor = numbers(), torch.tensor(2.0)
    with capturing() as graph:
        y = x * factor
    factor.fill_(5)
    graph.replay()
    return y.tolist()


def probe_a_stale_pointer_reads_the_next_owner():
    x = numbers()
    with capturing() as graph:
        y = x + 1
    address = x.data_ptr()
    del x
    others = [torch.full([4], 7.0, device="cuda") for _ in range(4)]
    graph.replay()
    return [address in [other.data_ptr() for other in others], y.tolist()]


def probe_freed_memory_faults():
    x = torch.ones(2**24, device="cuda")
    with capturing() as graph:
        x.add_(1)
    del x
    torch.cuda.empty_cache()
    graph.replay()


def probe_a_bad_index_shows_at_the_replay():
    x, index = numbers(), torch.tensor([1], device="cuda")
    with capturing() as graph:
        x.index_select(0, index)
    index.fill_(9)
    graph.replay()


def probe_replays_draw_new_numbers():
    with capturing() as graph:
        drawn = torch.rand(4, device="cuda")
    graph.replay()
    first = drawn.clone()
    graph.replay()
    return not first.equal(drawn)


def errors_in_capture(work):
    """Return the error of the call, and that of the capture's end."""
    x, errors = numbers(), []
    try:
        with capturing():
            try:
                work(x)
            except RuntimeError as error:
                errors.append(probes.ERRORS.search(str(error))[0])
    except RuntimeError as error:
        errors.append(probes.ERRORS.search(str(error))[0])
    return errors


def probe_reading_a_number():
    return errors_in_capture(lambda x: x[0].item())


def probe_a_shape_that_depends_on_values():
    return errors_in_capture(lambda x: x[x > 1])


def probe_synchronising():
    return errors_in_capture(lambda x: torch.cuda.synchronize())


def on_side_stream(x, joins):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        x.add_(1)
    if joins:
        main.wait_stream(side)


def probe_a_side_stream_is_captured_too():
    x = numbers()
    with capturing() as graph:
        on_side_stream(x, joins=True)
    before = x[0].item()
    graph.replay()
    return [before, x[0].item()]


def probe_a_side_stream_that_never_joins():
    return errors_in_capture(lambda x: on_side_stream(x, joins=False))


if __name__ == "__main__":
    probes.main(dict(globals()))
