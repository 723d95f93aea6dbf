"""Instructions at which threads wait for each other, and those that the lanes of a warp do together."""

from __future__ import annotations

import re
from collections.abc import Callable

from .memory import pointer, spaces
from .operands import Instruction, bits_of, format_of, joined, parts_of, truth, values_in, values_of

_ALL_LANES = "~0u"
_VOTES = {"ballot": "votes", "any": "votes != 0", "all": "votes == mask", "uni": "!votes || votes == mask"}
_REDUCTIONS = {
    **{name: f"total {sign} own" for name, sign in zip(("add", "and", "or", "xor"), "+&|^")},
    "min": "own < total ? own : total",
    "max": "own > total ? own : total",
}
_COUNTS = {"popc": "barrier->votes", "or": "barrier->votes != 0", "and": "barrier->votes == barrier->voters"}


def _together(mask: str, before: str, *for_each_lane: str) -> str:
    """The last lane to arrive does the work of all. It takes each step for every lane before the next."""
    steps = " ".join(f"FOR_EACH_LANE {{ {step} }}" for step in for_each_lane)
    return f"WITH_WARP({mask}, {'REQUIRE_ONE_PLACE;' * bool(steps)} {before} {steps});"


def shuffle(instruction: Instruction) -> str:
    target, *sources = instruction.operands
    value, offset, clamp, mask = map(bits_of, sources)
    result, is_valid = map(bits_of, [*target.split("|"), "_"][:2])
    mode = next(word for word in instruction.modifiers if word != "sync").upper()
    take = f"int from = source_lane({mode}, lane, {offset}, {clamp}); {is_valid} = from >= 0;"
    gathered = f"given[lane] = {value};"
    return _together(
        mask, "uint32_t given[32] = {0};", gathered, f"{take} {result} = given[from < 0 ? lane : from];"
    )


def vote(instruction: Instruction) -> str:
    target, condition, mask = instruction.operands
    answer = _VOTES[instruction.modifiers[-1]]
    counted = f"votes |= (uint32_t){truth(condition)} << lane;"
    return _together(bits_of(mask), "uint32_t votes = 0;", counted, f"{bits_of(target)} = {answer};")


def reduce(instruction: Instruction) -> str:
    (target, source, mask), of = instruction.operands, instruction.types[0]
    if len(instruction.modifiers) > 2:
        raise instruction.refused()
    value, form = values_of(source, of)[0], _REDUCTIONS[instruction.modifiers[-1]]
    step = f"__typeof__(total) own = {value}; total = seen++ ? {form} : own;"
    before = f"int seen = 0; __typeof__({value}) total;"
    return _together(bits_of(mask), before, step, f"{bits_of(target)} = {joined(['total'], of)};")


def match(instruction: Instruction) -> str:
    target, source, mask = instruction.operands
    if "any" not in instruction.modifiers:
        raise instruction.refused()
    alike = "uint32_t alike = 0; for (int at = 0; at < 32; at++) alike |= (given[at] == given[lane]) << at;"
    gathered = f"given[lane] = {values_of(source, instruction.types[0])[0]};"
    return _together(
        bits_of(mask), "uint64_t given[32];", gathered, f"{alike} {bits_of(target)} = alike & mask;"
    )


def elect(instruction: Instruction) -> str:
    leader, is_leader = map(bits_of, instruction.operands[0].split("|"))
    chosen = f"{leader} = __builtin_ctz(mask); {is_leader} = lane == __builtin_ctz(mask);"
    return _together(bits_of(instruction.operands[1]), "", chosen)


def move_matrices(instruction: Instruction) -> str:
    """Each lane names a row of eight numbers, and holds two numbers of each matrix."""
    is_load = instruction.name == "ldmatrix"
    registers, address = instruction.operands[:: 1 if is_load else -1]
    if "m8n8" not in instruction.modifiers:
        raise instruction.refused()
    place = (
        "[{} + lane % 4 * 2 + {}][lane / 4]"
        if "trans" in instruction.modifiers
        else "[{} + lane / 4][lane % 4 * 2 + {}]"
    )
    moves = []
    for matrix, register in enumerate(map(bits_of, parts_of(registers))):
        low, high = (f"rows{place.format(8 * matrix, half)}" for half in (0, 1))
        moves.append(
            f"{register} = {low} | (uint32_t){high} << 16;"
            if is_load
            else f"{low} = {register}; {high} = {register} >> 16;"
        )
    named = f"if (lane < {8 * len(moves)}) rows[lane] = {pointer(address, spaces(instruction)[0], 16)};"
    return _together(_ALL_LANES, "uint16_t *rows[32];", named, " ".join(moves))


def multiply(instruction: Instruction) -> str:
    """Four lanes share a row of A or of the sums, and a column of B. A register holds neighbours."""
    shape = re.fullmatch(r"sync\.aligned\.m16n8k(\d+)\.row\.col", ".".join(instruction.modifiers))
    if not shape or len(instruction.types) != 4 or "f64" in instruction.types:
        raise instruction.refused()
    results, left, right, addends = map(parts_of, instruction.operands)
    result_type, left_type, right_type, addend_type = (
        f"{of}x{32 // format_of(of)[1]}" for of in instruction.types
    )
    gathered = []
    for name, registers, of, stacked in (("a", left, left_type, 2), ("b", right, right_type, 1)):
        for place, register in enumerate(registers):
            bits = bits_of(register) if "tf32" not in of else f"({bits_of(register)} & ~0x1fff)"
            values = values_in(bits, of)
            for offset, value in enumerate(values):
                depth = f"({place // stacked * 4} + lane % 4) * {len(values)} + {offset}"
                gathered.append(f"{name}[lane / 4 + {place % stacked * 8}][{depth}] = {value};")
    starts = [value for register in addends for value in values_of(register, addend_type)]
    sums = [
        f"{start} + dot(a[lane / 4 + {place // 2 * 8}], b[lane % 4 * 2 + {place % 2}], {shape[1]})"
        for place, start in enumerate(starts)
    ]
    named, together = [f"sums[{place}]" for place in range(len(sums))], len(sums) // len(results)
    stored = (
        f"{bits_of(result)} = {joined(named[place * together :][:together], result_type)};"
        for place, result in enumerate(results)
    )
    finished = f"const double sums[] = {{{', '.join(sums)}}}; {' '.join(stored)}"
    return _together(
        _ALL_LANES, f"float a[16][{shape[1]}]; float b[8][{shape[1]}];", " ".join(gathered), finished
    )


def barrier(instruction: Instruction) -> str:
    modifiers, operands = instruction.modifiers, list(instruction.operands)
    if "warp" in modifiers:
        return _together(bits_of(operands[0]), "")
    if "cluster" in modifiers:
        if "arrive" in modifiers:
            return "t->cluster_turn = 1 + arrive(&t->block->cluster->barrier, 0);"
        cluster = "t->block->cluster"
        return f"WAIT_UNTIL(has_passed(&{cluster}->barrier, t->cluster_turn - 1, {cluster}->live));"
    target, voted = (bits_of(operands.pop(0)), truth(operands.pop())) if "red" in modifiers else ("", "0")
    chosen = f"(t->block->barriers + {bits_of(operands[0])} % 16)"
    count = values_of(operands[1], "u32")[0] if operands[1:] else "t->block->live"
    passed = f"has_passed({chosen}, t->turn, {count})"
    arrived = f"t->turn = arrive({chosen}, {voted}); {passed};"
    if "arrive" in modifiers:
        return arrived
    counted = next((_COUNTS[word] for word in modifiers if word in _COUNTS), "")
    return f"{arrived} WAIT_UNTIL({passed}); " + (
        target and f"Barrier *barrier = {chosen}; {target} = {counted};"
    )


INSTRUCTIONS: dict[str, Callable[[Instruction], str]] = {
    "shfl": shuffle,
    "vote": vote,
    "redux": reduce,
    "match": match,
    "elect": elect,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "mma": multiply,
    "bar": barrier,
    "barrier": barrier,
}
