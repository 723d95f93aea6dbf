"""A whole kernel as one C function, which runs a thread until it has to wait and resumes it there later."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from . import arithmetic, memory, warps
from .operands import REGISTER, Instruction, bits_of, format_of, variable

# With no caches and no copy under way, these have nothing to do.
_NO_EFFECT = re.compile(
    r"fence|membar|prefetchu?|griddepcontrol|nanosleep|setmaxnreg|createpolicy|discard|applypriority"
)
_MAY_POLL = re.compile(r"atom\.|ld\.(.*\.)?(volatile|acquire|relaxed|cv)\b|mbarrier\.(try|test)_wait")
_CLOCKS = frozenset({"%clock", "%clock64", "%globaltimer"})
_SHARED_ACCESS = re.compile(r"(ld|st|cp)\.(.*\.)?shared.*")
_DECLARATION = re.compile(
    r"(?:\.extern\s+)?(?:\.(?:visible|weak)\s+)?\.(?P<space>shared|local|param|global|const)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<type>[bsuf]\d+)[^,;{]*?\s(?P<name>[\w$]+)"
    r"(?:\[(?P<count>\d*)\])?\s*(?:=\s*(?P<values>[^;]*))?(?=[,;)]|$)"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|\.(?:loc|file)\b.*|[^;]+;)")
_BASES = {
    "shared": "t->block->rank << 24",
    "local": "t->local",
    "param": "launch->parameters",
    "global": "statics",
}
_SPECIAL_REGISTERS = {
    **{
        f"%{name}.{axis}": f"{vector}[{place}]"
        for name, vector in {
            "tid": "t->id",
            "ntid": "launch->block",
            "ctaid": "t->block->id",
            "nctaid": "launch->grid",
            "cluster_ctaid": "t->block->id_in_cluster",
            "cluster_nctaid": "launch->cluster",
            "clusterid": "t->block->cluster->id",
            "nclusterid": "clusters_in_grid",
        }.items()
        for place, axis in enumerate("xyz")
    },
    "%laneid": "t->lane",
    "%warpid": "t->warp - t->block->warps",
    "%lanemask_lt": "(1u << t->lane) - 1",
    "%lanemask_le": "(2u << t->lane) - 1",
    "%lanemask_gt": "-(2u << t->lane)",
    "%lanemask_ge": "-(1u << t->lane)",
    "%cluster_ctarank": "t->block->rank",
    "%cluster_nctarank": "volume(launch->cluster)",
    "%dynamic_smem_size": "launch->shared_bytes",
    **dict.fromkeys(sorted(_CLOCKS), "rounds * 1000"),
    "WARP_SZ": "32",
}
_SOURCE = """\
#define REGISTERS {registers}
enum {{ STATIC_SHARED_BYTES = {shared}, LOCAL_BYTES = {local}, STATIC_BYTES = {statics} }};
#include "ptx_kernel.h"
{names}
void pack_parameters(char *into, void **parameters) {{ {packing} }}
__attribute__((constructor)) static void set_statics(void) {{ {initial_values} }}
static void step(Thread *t) {{
    uint64_t {temporaries};
    switch (t->resume) {{ case 0:
{body}
    }}
    leave(t);
}}
"""
_MOST_PARAMETER_BYTES = 4096
_Statement = tuple[tuple[int, ...], str]


def translate(module: str, name: str) -> str:
    """Return C that defines `run_grid`. Raise NotImplementedError for an instruction that is not known."""
    module = re.sub(r"//.*|(?s:/\*.*?\*/)", "", module)
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*\))[^{{]*\{{", module)
    if not entry:
        raise NotImplementedError("a kernel that its module's PTX lacks")
    # A compiler writes at least `ret`, so this is one of the simulator's own placeholders.
    if not (statements := list(_with_own_registers(_statements(module, entry.end())))):
        raise NotImplementedError("its code, which was not compiled")
    symbols, used = _Symbols(), set(re.findall(r"[\w$]+", " ".join(text for _, text in statements)))
    packing = [
        symbols.add_parameter(place, found) for place, found in enumerate(_DECLARATION.finditer(entry[1]))
    ]
    own = [found for _, text in statements if (found := _DECLARATION.match(text))]
    outer = _DECLARATION.finditer(re.sub(r"(?ms)\.(entry|func)\b[^;{]*(;|\{.*?^\}$)", "", module))
    for found in sorted([*own, *(found for found in outer if found["name"] in used)], key=_is_dynamic):
        symbols.add(found)
    body = "\n".join(_Body(statements).lines())
    return _source(body, symbols, packing, {text for _, text in statements if text.startswith(".reg")})


def _source(body: str, symbols: _Symbols, packing: list[str], declarations: set[str]) -> str:
    known = {variable(name): value for name, value in (_SPECIAL_REGISTERS | symbols.addresses).items()}
    # A register that no other stretch of code uses need not outlive a wait, so the compiler may drop it.
    stretches = re.split(r"WAIT_UNTIL|WITH_WARP|GIVE_WAY|POLL|\blabel_\w+:", body)
    uses = Counter(name for stretch in stretches for name in {*REGISTER.findall(stretch)} - known.keys())
    declared = {variable(name) for text in declarations for name in re.findall(r"[%$\w]+", text)} | {"reg__"}
    if unknown := [
        name for name in uses if name not in declared and name.rstrip("0123456789") not in declared
    ]:
        raise NotImplementedError(f"the name {unknown[0]}")
    in_warps = {name for line in body.splitlines() if "WITH_WARP" in line for name in REGISTER.findall(line)}
    kept = [name for name, count in uses.items() if count > 1 or name in in_warps]
    names = [f"#define {name} ((uint64_t)({value}))" for name, value in known.items()]
    names += [f"#define {name} t->registers[{place}]" for place, name in enumerate(sorted(kept))]
    return _SOURCE.format(
        registers=len(kept) + 1,
        shared=symbols.sizes["shared"],
        local=symbols.sizes["local"] + 1,
        statics=symbols.sizes["global"] + 1,
        names="\n".join(names),
        packing=" ".join(packing),
        initial_values=" ".join(symbols.initial_values),
        temporaries=", ".join(["unused", *sorted(uses.keys() - set(kept))]),
        body=body,
    )


def _statements(module: str, start: int) -> Iterator[_Statement]:
    """Yield each statement of a function with the scopes that it lies in, the outermost first."""
    scopes: tuple[int, ...] = (0,)
    while scopes and (found := _STATEMENT.match(module, start)):
        text, start = found[1], found.end()
        if text in "{}":
            scopes = (*scopes, start) if text == "{" else scopes[:-1]
        else:
            yield scopes, text.removesuffix(";").strip()


def _with_own_registers(statements: Iterator[_Statement]) -> Iterator[_Statement]:
    """Rename the registers that an inner scope declares, since they may hide the kernel's own."""
    renamed: dict[int, dict[str, str]] = {}
    for scopes, text in statements:
        if len(scopes) > 1 and text.startswith(".reg"):
            for name, count in re.findall(r"(?<![.\w<])([%$\w]+)(?:<(\d+)>)?", text):
                for each in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                    renamed.setdefault(scopes[-1], {})[each] = f"{each}_in_{scopes[-1]}_"
            text = f".reg {' '.join(renamed[scopes[-1]].values())}"
        elif visible := {old: new for scope in scopes for old, new in renamed.get(scope, {}).items()}:
            text = "".join(
                visible.get(word, word) for word in re.split(r"((?<![.:\w])[%$\w]+(?![.\w]))", text)
            )
        yield scopes, text


def _is_dynamic(declaration: re.Match[str]) -> bool:
    """Dynamic shared memory has no size, and lies after all that is static."""
    return declaration["count"] == "" and not declaration["values"]


class _Symbols:
    def __init__(self) -> None:
        self.addresses: dict[str, str] = {}
        self.sizes = dict.fromkeys(_BASES, 0)
        self.initial_values: list[str] = []

    def _place(self, declaration: re.Match[str], space: str) -> tuple[int, int]:
        width = format_of(declaration["type"])[1] // 8
        size = 0 if _is_dynamic(declaration) else width * int(declaration["count"] or 1)
        alignment = int(declaration["alignment"] or width)
        offset = -(-self.sizes[space] // alignment) * alignment
        self.sizes[space] = offset + size
        self.addresses[declaration["name"]] = f"(uint64_t)({_BASES[space]}) + {offset}"
        return offset, size

    def add_parameter(self, place: int, declaration: re.Match[str]) -> str:
        """Return C that copies it from a launch."""
        offset, size = self._place(declaration, "param")
        if offset + size > _MOST_PARAMETER_BYTES:
            raise NotImplementedError("so many parameters")
        return f"memcpy(into + {offset}, parameters[{place}], {size});"

    def add(self, declaration: re.Match[str]) -> None:
        # Inside a function, `.param` declares the arguments of a call.
        space = {"param": "local", "const": "global"}.get(declaration["space"], declaration["space"])
        offset, _ = self._place(declaration, space)
        if space == "global" and not declaration["values"]:
            raise NotImplementedError("a variable that the host or another kernel may set")
        if values := declaration["values"]:
            listed = ", ".join(map(bits_of, re.findall(r"[^{},\s]+", values)))
            if REGISTER.search(listed):
                raise NotImplementedError("a table of addresses")
            array = f"(uint{format_of(declaration['type'])[1]}_t[]){{{listed}}}"
            self.initial_values.append(f"memcpy(statics + {offset}, ({array}), sizeof({array}));")


class _Body:
    def __init__(self, statements: list[_Statement]) -> None:
        self._statements = statements
        self._labels = {(scopes[-1], text[:-1]) for scopes, text in statements if text.endswith(":")}
        self._latest_access = ""

    def lines(self) -> Iterator[str]:
        for scopes, text in self._statements:
            if text.endswith(":"):
                self._latest_access = ""  # Any access may come before a jump here.
                yield f"{self._label(scopes, text[:-1])}:;"
            elif text and not text.startswith("."):
                instruction = Instruction.parse(text)
                code = self._code(instruction, scopes)
                yield self._pause_before(instruction) + f"if ({instruction.guard or 1}) {{ {code} }}"

    def _label(self, scopes: tuple[int, ...], name: str) -> str:
        scope = next(scope for scope in reversed(scopes) if (scope, name) in self._labels)
        return f"label_{scope}_{name.replace('$', '')}"

    def _pause_before(self, instruction: Instruction) -> str:
        if _MAY_POLL.match(instruction.opcode) or _CLOCKS.intersection(instruction.operands):
            self._latest_access = ""
            return "POLL; "
        if not (access := _SHARED_ACCESS.fullmatch(instruction.opcode)):
            return ""
        # Lanes move in step on a card, so code may count on its neighbours' writes without a barrier.
        earlier, self._latest_access = self._latest_access, "read" if access[1] == "ld" else "write"
        return "GIVE_WAY; " * (earlier != self._latest_access)

    def _code(self, instruction: Instruction, scopes: tuple[int, ...]) -> str:
        name = instruction.name
        if name == "bra":
            return f"goto {self._label(scopes, instruction.operands[0])};"
        if name in ("ret", "exit"):
            return "break;"
        if name == "trap":
            return "fail(LAUNCH_FAILED);"
        if name == "call":
            called = " ".join(instruction.operands)
            return (
                ""
                if "vprintf" in called
                else f"fail({'ASSERTION_FAILED' if '__assertfail' in called else 'GAVE_UP'});"
            )
        if _NO_EFFECT.fullmatch(name):
            return ""
        if "b128" in instruction.modifiers or (name == "st" and not instruction.types):
            raise instruction.refused()
        return (memory.INSTRUCTIONS.get(name) or warps.INSTRUCTIONS.get(name) or arithmetic.statement)(
            instruction
        )
