"""Probes of tensors that have no values, which only a simulated card has. They are run like `probes.py`."""

import resource

import probes
import torch
import triton
import triton.language as tl
from vllm_repro_simulator.stream import drop_values
from vllm_repro_simulator.tensors import Operand


def weights(*shape, dtype=torch.bfloat16):
    tensor = torch.empty(shape, dtype=dtype, device="cuda")
    drop_values(tensor)
    return tensor


def lacks_values(*tensors):
    return [Operand.of(tensor).lacks_values for tensor in tensors]


def probe_the_mark_spreads_and_costs_no_ram():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    table, tokens = weights(2**17, 2**13), torch.arange(2**13, device="cuda")
    logits = (torch.nn.functional.embedding(tokens, table) @ table.T).float().softmax(-1)
    grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [*lacks_values(logits, table.clone(), tokens + 1), list(logits.shape), grown_kib < 2**18]


def probe_thousands_of_allocations():
    many = [weights(2**23) for _ in range(4000)]
    return all(lacks_values(*many))


def probe_a_choice_is_a_legal_one():
    scores, chosen = weights(3, 8).topk(4)
    return [*lacks_values(scores, chosen), [len(set(row)) for row in chosen.tolist()]]


def probe_stale_bytes_do_not_show():
    ones = torch.ones(64, device="cuda")
    torch.add(weights(64, dtype=torch.float32), 1, out=ones)
    return [*lacks_values(ones), ones.cpu().count_nonzero().item()]


def probe_new_values_end_the_mark():
    overwritten, freed = weights(64), weights(64)
    overwritten.copy_(torch.ones(64))
    address = freed.data_ptr()
    del freed
    reused = torch.empty(64, dtype=torch.bfloat16, device="cuda")
    return [*lacks_values(overwritten, reused), overwritten.sum().item(), reused.data_ptr() == address]


def probe_a_lookup_is_still_checked():
    weights(8, 8).index_select(0, torch.tensor([8], device="cuda"))


@triton.jit
def copy_rows(table, rows, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(table + tl.load(rows + tl.program_id(0)) * WIDTH + columns)
    tl.store(out + tl.program_id(0) * WIDTH + columns, row + 1)


def copied(*rows):
    out, rows = torch.ones(len(rows), 64, device="cuda"), torch.tensor(rows, device="cuda")
    copy_rows[(len(rows),)](weights(8, 64), rows, out, 64)
    return [*lacks_values(out, rows), out.cpu().count_nonzero().item()]


def probe_triton_spreads_the_mark():
    return copied(3, 0, 7)


def probe_writing_a_part_gives_the_rest_no_values():
    out = weights(8, 64, dtype=torch.float32)
    copy_rows[(1,)](torch.ones(1, 64, device="cuda"), torch.tensor([0], device="cuda"), out, 64)
    return lacks_values(out[1:])


def probe_triton_still_checks_addresses():
    copied(3, 2**32, 7)


def probe_a_replay_spreads_the_mark():
    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
    graph.replay()
    first = [*lacks_values(y), y[0].item()]
    drop_values(x)
    graph.replay()
    return [*first, *lacks_values(y)]


if __name__ == "__main__":
    probes.main(dict(globals()))
