"""What a move between two builds changes, for a terminal and as JSON."""

import json
from collections.abc import Iterator, Sequence

from pytest_vllm_repro.matrix.columns import Column
from pytest_vllm_repro.matrix.matrix import State
from pytest_vllm_repro.matrix.moves import Effect, Entry, Move
from pytest_vllm_repro.matrix.render import wording
from pytest_vllm_repro.support.text import count, inert, one_line

EFFECT_HEADINGS = {
    Effect.FIXES: "Fixes",
    Effect.BRINGS: "Brings",
    Effect.KEEPS: "Still has",
    Effect.HAS: "Has",
    Effect.MAY_FIX: "May fix, by the cases' claims",
    Effect.UNTESTED: "Untested",
}
CLAIMED = "the case claims that this release has the bug"
THIN = "That is too few to rely on."
TOO_FEW = "Too few cases ran here to recommend a build"
UNKNOWN_BUGS = "Its bugs are unknown"
NO_TRIAL = "No test had a fair trial here"


def moves_text(moves: Sequence[Move]) -> str:
    text = "\n\n".join("\n".join(_lines(move)) for move in moves)
    marks = {"*": wording.STALE, "?": wording.DOUBTFUL}
    cells = [
        wording.cell_text(cell)
        for move in moves
        for entries in _listed(move).values()
        for entry in entries
        for cell in (entry.old, entry.new)
    ]
    legend = "".join(f"\n{mark} {words}" for mark, words in marks.items() if any(mark in c for c in cells))
    return inert(f"{text}\n{legend}".rstrip() + "\n")


def _lines(move: Move) -> Iterator[str]:
    yield f"{one_line(move.table.hardware)}: {_headline(move)}"
    if move.target:
        yield f"  {_basis(move, move.target)}"
    for effect, entries in _listed(move).items():
        yield f"  {EFFECT_HEADINGS[effect]} ({len(entries)}):"
        yield from (f"    {_entry_text(move, entry)}" for entry in entries)
    if untested := move.effects[Effect.UNTESTED]:
        claimed = sum(entry.is_claimed for entry in untested)
        claims = f", of which {claimed} claimed to be affected" * bool(claimed)
        yield f"  Untested: {count(len(untested), 'case')}{claims}. --json names them."


def _listed(move: Move) -> dict[Effect, list[Entry]]:
    return {effect: own for effect, own in move.effects.items() if own and effect is not Effect.UNTESTED}


def _headline(move: Move) -> str:
    if move.start and move.start_never_ran:
        claims = f"It is claimed by {count(move.claiming_start, 'case')}"
        return f"{move.start.label} never ran here. {claims if move.claiming_start else UNKNOWN_BUGS}"
    if move.target and move.is_thin and not move.is_chosen:
        return TOO_FEW
    if move.target is None:
        return f"Nothing is measured here on {move.start.label} or later" if move.start else NO_TRIAL
    is_best = move.is_best and not move.is_thin
    if move.start is None:
        return f"Best measured build: {move.target.label}" if is_best else move.target.label
    if is_best and move.start == move.target:
        return f"No measured build is better than {move.start.label}"
    if is_best:
        return f"Best measured move from {move.start.label}: {move.target.label}"
    return f"From {move.start.label} to {move.target.label}"


def _basis(move: Move, target: Column) -> str:
    tried = move.tried(target)
    failing = sum(cell.verdict != "clean" for cell in tried) or "none"
    share = f"{len(tried)} of {count(len(move.rows), 'case')}"
    sentences = [
        f"{share} had a fair trial on {target.label}, and {failing} failed.",
        THIN * move.is_thin,
        wording.CONFIRM * move.table.simulated,
    ]
    return " ".join(filter(None, sentences))


def _entry_text(move: Move, entry: Entry) -> str:
    cells = [entry.new] if move.start in (None, move.target) else [entry.old, entry.new]
    impact = f" ({entry.impact})" * bool(entry.impact)
    return f"{one_line(entry.row.id)}{impact}: {' -> '.join(map(wording.cell_text, cells))}"


def moves_json(moves: Sequence[Move]) -> str:
    listed = [
        {
            "hardware": move.table.hardware,
            "simulated": move.table.simulated,
            "from": move.start and move.start.label,
            "to": move.target and move.target.label,
            "recommended": bool(move.target and move.is_best and not move.is_thin),
            **{effect: list(map(_entry_json, entries)) for effect, entries in move.effects.items()},
        }
        for move in moves
    ]
    return json.dumps({"moves": listed}, indent=2) + "\n"


def _entry_json(entry: Entry) -> dict[str, object]:
    old, new = entry.old, entry.new
    return {
        "case": entry.row.id,
        "impact": entry.impact or None,
        "old": old.state if old else State.NOT_RUN,
        "new": new.state if new else State.NOT_RUN,
        "stale": any(cell.stale for cell in (old, new) if cell),
        "doubtful": bool(new and new.doubtful),
        "claimed": entry.is_claimed,
    }
