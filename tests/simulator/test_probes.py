"""What a simulated card answers under vLLM's own CUDA wheel. `make test-gpu` asks a real card the same."""

import msgspec
import pytest

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.simulator.cards import SimulatedHost, known_cards, parse_simulated
from pytest_vllm_repro.simulator.library import simulator_env
from tests.simulator.running import simulated_answers

pytestmark = pytest.mark.real


@pytest.fixture
def ask(tmp_path):
    build = ensure_build(parse_spec("0.24.0", simulated=True), print)
    return lambda *args: simulated_answers(
        build.python, simulator_env(build, print), args[0], tmp_path, *args[1:]
    )


def test_torch_and_triton_give_values_and_fail_as_on_a_card(ask):
    found, report = ask(parse_simulated("gb10"), "probes.py")
    assert found.pop("properties")["shared_memory_per_block_optin"] == 99 * 1024
    assert found == {
        "torch_values": [True] * 9,
        "product_in_a_wider_type": True,
        "seeds": [True, False],
        # These are the numbers that people's scripts print on real cards after `torch.manual_seed(0)`.
        "first_draws": [[0.399, 0.5167, 0.0249], [-0.9247, -0.4253, -2.6438]],
        "large_draw_on_any_number_of_threads": True,
        "ties_and_nans_in_argmax": [[1, 0], [[1, 1, 1]], 1],
        "scaled_product": [True, "not supported"],
        "grid_barrier": [10, 12, 30, 32, 20, 22],
        "calls": [0.0, -210.0],
        "stray_load_in_a_call": "illegal memory access",
        "mixed_devices": "same device",
        "wrong_shapes": "cannot be multiplied",
        "index_out_of_range": "assert triggered",
        "too_much_memory": "out of memory",
        "zeros_cost_no_host_memory": [0, 8, True],
        "masked_store": [0, 1, 2, 3, 4, -1],
        "stray_store": "illegal memory access",
        "stray_load": "illegal memory access",
        "fault_ends_the_context": "illegal memory access",
        "cpu_pointer": "cannot be accessed from Triton",
        "bad_grid": "invalid argument",
        "matrix_product": True,
        "tiles_of_128_kib": "shared memory",
        "reductions_and_control_flow": [True, True, [-6, -16]],
        "narrow_floats": True,
        "tensor_descriptors": True,
        "tensor_descriptors_as_arguments": True,
        "inline_assembly": [True, "7f110533"],
        "block_scaled_product": True,
        "philox": "6627e8d5",  # Philox4x32-10's published answer for a counter and key of zero
    }
    assert {line.split()[0] for line in report} == {"stray"}


def test_a_launch_that_the_driver_refuses_is_refused(ask):
    wrong = "invalid value"
    assert ask(parse_simulated("h100"), "launch_probes.py")[0] == {
        "launch_bounds": ["ok", wrong],
        "static_and_dynamic_shared_memory": ["ok", wrong, wrong, "ok", "ok"],
        "clusters": ["ok", "cluster", "cluster"],
        "cooperative_launches": ["ok", "too large"],
        "what_is_no_kernel": ["not found", "invalid image"],
        "tensor_maps": ["ok", wrong, wrong, wrong, wrong, "ok"],
    }


def test_overruns_are_caught_and_libraries_that_load_kernels_get_through(ask):
    found, report = ask(parse_simulated("h100"), "library_probes.py")
    assert found == {
        "a_short_overrun": "illegal memory access",
        "a_read_of_the_neighbour": "illegal memory access",
        "a_view_may_reach_its_whole_storage": list(range(8)),
        "an_address_from_a_table_may_lead_anywhere": 7,
        "memory_shared_between_processes": [[0, 2, 4], 0],
        "deep_gemm": [True, True, True],
        "deep_gemm_without_a_reference": None,
        "cute_dsl": ["launched", "refused", [0, 1, 2, 3]],
    }
    overrun = "it went outside the storage of one of its tensors"
    assert report[:2] == [f"stray\tfill: {overrun}", f"stray\tfetch: {overrun}"]
    [unrun] = report[2:]
    assert unrun.startswith("unrun\tdeep_gemm::")


def test_a_kernel_runs_from_its_ptx(ask):
    found, report = ask(parse_simulated("h100"), "ptx_probes.py")
    assert found == {
        "tensor_cores_and_shuffles": [True] * 3,
        "arithmetic": {
            "signed field": -8,
            "high half": -1,
            "signed shift": -1,
            "saturated": 2**31 - 1,
            "rounded down": 2**23,
            "pair of FP8": 0x7E38,
            "hidden register": 1,
            "wide constant": 3,
            "constant": -2,
            "ballot": 7,
            "sum of lanes": 496,
            "past the last lane": 31,
        },
        "blocks_wait_for_each_other": [96] * 4,
        "a_cluster_shares_its_memory": [1, 0, 3, 2],
        "a_bulk_copy_completes_its_barrier": 35,
        "a_replay_runs_it": 10,
        "lanes_move_in_step": [1],
        "a_stray_load": "illegal memory access",
        "an_instruction_that_is_not_translated": None,
    }
    assert report == ["replayed\ta CUDA graph", "stray\tprobe", "unrun\tprobe"]


def test_graphs_behave_as_cuda_documents_them(ask):
    found, report = ask(parse_simulated("h100"), "graph_probes.py")
    refused = ["not permitted when stream is capturing", "previous error during capture"]
    assert found == {
        "a_capture_runs_nothing_and_each_replay_does": [0, 1, 2],
        "every_kind_of_work_is_replayed_in_order": 2 * (10 + 2 * 100),
        "a_scalar_is_frozen": [0, 2, 4, 6],
        "a_stale_pointer_reads_the_next_owner": [True, [8] * 4],
        "freed_memory_faults": "illegal memory access",
        "a_bad_index_shows_at_the_replay": "assert triggered",
        "replays_draw_new_numbers": True,
        "reading_a_number": refused,
        "a_shape_that_depends_on_values": refused,
        "synchronising": refused,
        "a_side_stream_is_captured_too": [0, 1],
        "a_side_stream_that_never_joins": ["unjoined work"],
    }
    assert {line.split()[0] for line in report} == {"replayed", "stray"}


def test_missing_values_spread_while_indices_stay_true(ask):
    found, report = ask(parse_simulated("h100"), "missing_value_probes.py")
    assert found == {
        "the_mark_spreads_and_costs_no_ram": [True, True, False, [2**13, 2**17], True],
        "thousands_of_allocations": True,
        "a_choice_is_a_legal_one": [True, False, [4, 4, 4]],
        "stale_bytes_do_not_show": [True, 0],
        "new_values_end_the_mark": [False, False, 64, True],
        "a_lookup_is_still_checked": "assert triggered",
        "triton_spreads_the_mark": [True, False, 0],
        "writing_a_part_gives_the_rest_no_values": [True],
        "triton_still_checks_addresses": "illegal memory access",
        "a_replay_spreads_the_mark": [False, 2, True],
    }
    assert [line.split()[0] for line in report] == ["stray", "replayed"]


def test_a_card_with_more_shared_memory_takes_the_larger_tiles(ask):
    assert ask(parse_simulated("h100"), "probes.py", "tiles_of_128_kib") == ({"tiles_of_128_kib": True}, [])


def test_a_card_that_the_wheel_has_no_code_for(ask):
    volta = SimulatedHost(msgspec.structs.replace(known_cards()["t4"], capability="7.0"), 1, "volta")
    assert ask(volta, "probes.py", "torch_values") == ({"torch_values": "no kernel image"}, [])


def test_a_gb10_tells_nvml_no_size_and_multiplies_in_fp4(ask):
    assert ask(parse_simulated("gb10"), "vllm_probes.py", "nvml_memory", "nvfp4")[0] == {
        "nvml_memory": "not supported",
        "nvfp4": [True, False],
    }


def test_vllms_operators_are_checked_and_what_is_not_simulated_is_reported(ask):
    found, report = ask(parse_simulated("2xa100"), "vllm_probes.py")
    assert "not divisible by tile_n_size" in found.pop("launcher_checks")
    assert found == {
        "paged_attention": True,
        "attention_past_the_cache": "illegal memory access",
        "attention_with_an_unknown_option": None,
        "write_past_the_cache": "illegal memory access",
        "padding_is_not_written": 0,
        "gather_past_the_table_without_a_guard": "illegal memory access",
        "gather_past_the_table_with_a_guard": 16,
        "fault_after_untrue_indices": "illegal memory access",
        "flashinfer_sampling": [[1, 3], [1, 2, 3], [1]],
        "flashinfer_attention": True,
        "a_stand_in_under_torch_compile": "not traced",
        "operators_in_a_graph": [[2, 5]],
        "nvfp4": None,
        "nvml_memory": 81920,
        "collectives": [[11, 22], [1, 2, 10, 20], [11], [10, 20], [10, 20], [40, 80]],
    }
    assert [line for line in report if not line.startswith("stray")] == [
        "unrun\t_vllm_fa2_C::varlen_fwd with alibi_slopes",
        "unrun\t_C::gptq_shuffle",
        "gap\tthe indices that _C::gptq_shuffle computes, on which a device fault may rest (fill)",
        *(f"stand-in\t{kind}_sampling_from_probs" for kind in ("top_k", "top_p")),
        "stand-in\ttop_k_mask_logits",
        "stand-in\tpaged_run",
        "gap\tgemma_rmsnorm inside a graph of torch.compile",
        *["replayed\ta CUDA graph"] * 3,
    ]
