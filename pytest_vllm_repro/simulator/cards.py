"""What `--vllm-simulate=CARD` may say, the card files behind it, and which card would run a test."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from pytest_vllm_repro.hardware.device import GIB, MIB, Device, Inventory
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import SMALL, read_toml

MOST_CARDS = 16

# Where any card would do: vLLM supports this one best.
_USUAL = "h100"
_KNOWN = Path(__file__).with_name("known")
_Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Overhead = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Card(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of a card file. Sizes are in bytes unless the name says otherwise."""

    name: str  # as NVML gives it
    capability: str
    multiprocessors: _Positive
    memory_mib: Annotated[int, msgspec.Meta(ge=1024, le=2**20)]
    shared_memory_per_block: Annotated[int, msgspec.Meta(ge=48 * 1024, lt=2**31)]  # the opt-in maximum
    shared_memory_per_multiprocessor: _Positive
    threads_per_multiprocessor: Annotated[int, msgspec.Meta(ge=1024, lt=2**31)]
    blocks_per_multiprocessor: _Positive
    l2_bytes: Annotated[int, msgspec.Meta(ge=MIB, lt=2**31)]
    unified_memory: bool = False
    # The rest is memory that no tensor holds.
    reserved_mib: _Overhead = 0  # what `memory_mib` has and CUDA's total lacks
    context_mib: _Overhead = 0  # for each process that uses the card
    libraries_mib: _Overhead = 0  # the code of the kernels that a model loads, and cuBLAS's own memory
    communicator_mib: _Overhead = 0  # for each NCCL communicator
    collectives_mib: _Overhead = 0  # the buffers that a communicator adds at its first large message
    graph_bytes: _Overhead = 0  # for each CUDA graph
    graph_kernel_bytes: _Overhead = 0  # for each kernel or copy in a graph

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w .()+-]{0,62}", self.name, re.ASCII):
            raise ValueError("`name` takes 1 to 63 ASCII letters, digits, spaces and any of . _ ( ) + -")
        if not re.fullmatch(r"[1-9][0-9]?\.[0-9]", self.capability):
            raise ValueError('`capability` is a compute capability such as "12.1"')
        if self.reserved_mib + self.context_mib + self.libraries_mib >= self.memory_mib:
            raise ValueError(
                "`reserved_mib`, `context_mib` and `libraries_mib` leave nothing of `memory_mib`"
            )
        if self.shared_memory_per_block > self.shared_memory_per_multiprocessor:
            raise ValueError("`shared_memory_per_block` is more than `shared_memory_per_multiprocessor`")


@dataclass(frozen=True)
class SimulatedHost:
    card: Card
    count: int
    label: str = field(compare=False)  # what `--vllm-simulate` takes: "4xa30"

    def inventory(self) -> Inventory:
        return Inventory(tuple(map(self._device, range(self.count))), simulated=self.label)

    def describe_to_simulator(self) -> str:
        figures = msgspec.structs.asdict(self.card)
        major, minor = figures.pop("capability").split(".")
        head = {"name": figures.pop("name"), "count": self.count, "major": major, "minor": minor}
        figures["unified_memory"] = int(self.card.unified_memory)
        return ";".join(f"{name}={value}" for name, value in (head | figures).items())

    def _device(self, index: int) -> Device:
        return Device(
            index=index,
            uuid=f"GPU-00000000-0000-0000-0000-{index:012d}",
            name=self.card.name,
            vendor="nvidia",
            capability=self.card.capability,
            memory_gib=self.card.memory_mib * MIB / GIB,
            architecture=f"sm_{self.card.capability.replace('.', '')}",
            simulated=True,
            variant=self._variant(),
        )

    def _variant(self) -> str:
        """Results on cards with other figures must not be pooled."""
        for name, card in known_cards().items():
            if card == self.card:
                return "".join(re.findall(r"-(\d+gb)$", name)).upper()
        return f"file {hashlib.sha256(msgspec.json.encode(self.card)).hexdigest()[:6]}"


@cache
def known_cards() -> dict[str, Card]:
    """By the name that `--vllm-simulate` takes."""
    return {path.stem: read_card(path) for path in sorted(_KNOWN.glob("*.toml"))}


def parse_simulated(text: str) -> SimulatedHost:
    """`gb10`, `4xa30`, or the path of a card file with or without such a count."""
    text = text.strip()
    counted = re.fullmatch(r"([0-9]{1,9})[xX](.+)", text)
    count, name = (int(counted[1]), counted[2]) if counted and not _is_file(text) else (1, text)
    if not 1 <= count <= MOST_CARDS:
        raise BadInput(f"{text!r} asks for {count} cards; a simulated host has 1 to {MOST_CARDS}")
    if card := known_cards().get(name.lower()):
        return SimulatedHost(card, count, text.lower())
    if text.isprintable() and ("/" in name or name.endswith(".toml") or _is_file(name)):
        return SimulatedHost(read_card(Path(os.path.expanduser(name))), count, text)
    raise BadInput(
        f"{text!r} is not a known card. Name one of {', '.join(known_cards())}; "
        "several of one, as in 4xa30; or the path of a card file."
    )


def read_card(path: Path) -> Card:
    try:
        return msgspec.convert(read_toml(path, SMALL), Card)
    except msgspec.ValidationError as error:
        raise BadInput(
            f"{path} is not a card file: {str(error).replace('$.', '')}. "
            f"Write it as TOML in UTF-8, like {_KNOWN / 'h100.toml'}."
        ) from None


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text))


def host_for(needs: Requirement, current: SimulatedHost | None = None) -> SimulatedHost | None:
    """More of the current card if that would do, then the usual card, then the one with most memory."""
    if not 0 < needs.count <= MOST_CARDS:
        return None
    cards = known_cards()

    def preference(name: str) -> tuple[bool, bool, int]:
        card = cards[name]
        return current is None or card != current.card, name != _USUAL, -card.memory_mib

    for name in sorted(cards, key=preference):
        host = SimulatedHost(cards[name], needs.count, f"{needs.count}x{name}" if needs.count > 1 else name)
        if needs.candidates(host.inventory(), "cuda"):
            return host
    return None
