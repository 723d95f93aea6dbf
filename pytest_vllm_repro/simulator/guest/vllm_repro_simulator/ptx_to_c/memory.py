"""Instructions that read or write memory. An asynchronous copy is done as soon as it is issued."""

from __future__ import annotations

from collections.abc import Callable

from .operands import Instruction, bits_of, format_of, joined, parts_of, values_in, values_of

_UPDATES = {
    **{name: f"{{old}} {sign} {{0}}" for name, sign in zip(("add", "and", "or", "xor"), "+&|^")},
    "min": "{old} < {0} ? {old} : {0}",
    "max": "{old} > {0} ? {old} : {0}",
    "inc": "{old} >= {0} ? 0 : {old} + 1",
    "dec": "!{old} || {old} > {0} ? {0} : {old} - 1",
    "exch": "{0}",
    "cas": "{old} == {0} ? {1} : {old}",
}


def spaces(instruction: Instruction) -> list[str]:
    """Return the spaces that it names, its target's first. Every other space has the host's addresses."""
    named = (word.partition("::")[0] for word in instruction.modifiers)
    return [space for space in named if space in ("shared", "global")] or ["generic"]


def pointer(operand: str, space: str, alignment: int | str) -> str:
    """Return C that checks an address in brackets, and gives the host's."""
    address = bits_of(operand.strip("[] "))
    return f"{'in_shared' if space == 'shared' else 'in_memory'}(t, {address}, {alignment})"


def _cells(instruction: Instruction, address: str, count: int) -> str:
    _, width, lanes = format_of(instruction.types[0])
    at = pointer(address, spaces(instruction)[0], width * lanes // 8 * count)
    return f"{'u' * (instruction.types[0][0] != 's')}int{width * lanes}_t *cell = {at};"


def load(instruction: Instruction) -> str:
    targets = parts_of(instruction.operands[0])
    loads = (f"{bits_of(target)} = cell[{place}];" for place, target in enumerate(targets))
    return _cells(instruction, instruction.operands[1], len(targets)) + "".join(loads)


def store(instruction: Instruction) -> str:
    sources = parts_of(instruction.operands[1])
    stores = (f"cell[{place}] = {bits_of(source)};" for place, source in enumerate(sources) if source != "_")
    code = _cells(instruction, instruction.operands[0], len(sources)) + "".join(stores)
    return code + _completed(instruction, f"{len(sources)} * sizeof *cell", 2)


def _completed(instruction: Instruction, size: str, place: int) -> str:
    """An asynchronous transfer tells a barrier how many bytes have arrived."""
    if "mbarrier::complete_tx::bytes" not in instruction.modifiers:
        return ""
    return (
        f"update_mbarrier({pointer(instruction.operands[place], spaces(instruction)[0], 8)}, 0, -({size}));"
    )


def update(instruction: Instruction) -> str:
    """Threads run one at a time, so every update is atomic."""
    form = next((_UPDATES[word] for word in instruction.modifiers if word in _UPDATES), None)
    if form is None or "async" in instruction.modifiers:
        raise instruction.refused()
    targets, address, *sources = ["_"] * (instruction.name == "red") + instruction.operands
    of, code = instruction.types[0], []
    for place, given in enumerate(zip(*map(parts_of, sources[: 1 + ("{1}" in form)]))):
        lanes = zip(values_in("old", of), *(values_of(source, of) for source in given))
        new = joined([form.format(*others, old=old) for old, *others in lanes], of)
        target = bits_of([*parts_of(targets), *"_" * 8][place])
        code.append(
            f"old = cell[{place}]; cell[{place}] = {new}; moved |= cell[{place}] != old; {target} = old;"
        )
    return f"uint64_t old; {_cells(instruction, address, len(code))} {' '.join(code)}"


def copy(instruction: Instruction) -> str:
    modifiers = instruction.modifiers
    if any(word.startswith(("commit", "wait", "prefetch")) for word in modifiers):
        return ""
    if "mbarrier" in modifiers:  # Otherwise it adds an arrival that it then makes.
        barrier = pointer(instruction.operands[0], spaces(instruction)[0], 8)
        return f"update_mbarrier({barrier}, 1, 0);" if "noinc" in modifiers else ""
    if {"tensor", "reduce", "multicast::cluster", "cp_mask"} & set(modifiers):
        raise instruction.refused()
    target, source, size, *rest = instruction.operands
    size, (to, of) = values_of(size, "u32")[0], spaces(instruction)
    if "bulk" in modifiers:
        ends = "".join(
            pointer(f"{operand.strip('[] ')}+{instruction.operands[2]}+-16", space, 16) + ";"
            for operand, space in ((target, to), (source, of))
        )
        moved = (
            f"if ({size}) {{ {ends} memmove({pointer(target, to, 16)}, {pointer(source, of, 16)}, {size}); }}"
        )
        return moved + _completed(instruction, size, 3)
    rest = rest[: len(rest) - ("L2::cache_hint" in modifiers)]
    if rest and rest[0].lstrip("%!").startswith("p"):  # A predicate in place of the source's size.
        raise instruction.refused()
    taken = values_of(rest[0], "u32")[0] if rest else size
    return (
        f"void *to = memset({pointer(target, to, size)}, 0, {size});"
        f"if ({taken}) memcpy(to, {pointer(source, of, size)}, {taken});"
    )


def mbarrier(instruction: Instruction) -> str:
    (action, *modifiers), operands = instruction.modifiers, list(instruction.operands)
    target = "_" if operands[0].startswith("[") else operands.pop(0)
    barrier = pointer(operands[0], spaces(instruction)[0], 8)
    number = values_of(operands[1], "u32")[0] if operands[1:] else "1"
    arrivals_and_bytes = f"1, {number}" if "expect_tx" in modifiers else f"{number}, 0"
    forms = {
        "init": f"init_mbarrier({barrier}, {number})",
        "inval": "0",
        "arrive": f"update_mbarrier({barrier}, {arrivals_and_bytes})",
        "expect_tx": f"update_mbarrier({barrier}, 0, {number})",
        "complete_tx": f"update_mbarrier({barrier}, 0, -{number})",
        # An arrival's token is the parity of its phase, so both kinds of waiting are alike.
        **dict.fromkeys(("try_wait", "test_wait"), f"((MBarrier *){barrier})->phase != ({number} & 1)"),
    }
    if action not in forms:
        raise instruction.refused()
    return f"{bits_of(target)} = {forms[action]};"


def convert_address(instruction: Instruction) -> str:
    target, source = map(bits_of, instruction.operands)
    if spaces(instruction) != ["shared"]:
        return f"{target} = {source};"
    return f"{target} = (uint32_t){source}{'' if 'to' in instruction.modifiers else ' + SHARED_WINDOW'};"


def in_other_block(instruction: Instruction) -> str:
    target, source, rank = map(bits_of, instruction.operands)
    return f"{target} = {source} & ~0xff000000ull | ({rank} & 255) << 24;"


INSTRUCTIONS: dict[str, Callable[[Instruction], str]] = {
    "ld": load,
    "ldu": load,
    "st": store,
    "atom": update,
    "red": update,
    "cp": copy,
    "mbarrier": mbarrier,
    "cvta": convert_address,
    "mapa": in_other_block,
}
