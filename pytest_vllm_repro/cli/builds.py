"""`vllm-repro builds`: install ahead of time, list, prune."""

from typing import Annotated, Any

import typer

from pytest_vllm_repro.builds.cache.installed import (
    DiskMeter,
    InstalledBuild,
    cache_size,
    installed_builds,
    keep,
)
from pytest_vllm_repro.builds.cache.prune import prune as prune_builds
from pytest_vllm_repro.builds.install import check_spec, ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.builds.toolkit import toolkit_problems
from pytest_vllm_repro.hardware.device import Inventory
from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.simulator.cards import parse_simulated
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.output import emit_json, say
from pytest_vllm_repro.support.paths import cache_dir

builds = typer.Typer(help="Install builds ahead of time, list them with their sizes, or prune them.")

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def _wants_json(context: typer.Context, here: bool) -> bool:
    return here or bool(context.parent and context.parent.params.get("as_json"))


@builds.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_builds(context, as_json)


@builds.command()
def install(
    context: typer.Context,
    specs: Annotated[list[str], typer.Argument(metavar="SPEC", help="As for --vllm.")],
    simulate: Annotated[
        list[str] | None,
        typer.Option(
            "--vllm-simulate", metavar="CARD", help="Install what a simulated card runs: CUDA wheels."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Install builds now, so that tests need no network later. Exits 1 if any is blocked."""
    cards = list(map(parse_simulated, simulate or ()))
    found = Inventory() if cards else inventory()
    parsed = list(dict.fromkeys(parse_spec(text, simulated=bool(cards)) for text in specs))
    for spec in parsed:
        check_spec(spec)
    as_json = _wants_json(context, as_json)
    report: list[dict[str, Any]] = []
    for spec in parsed:
        try:
            build = ensure_build(spec, say)
        except Blocked as error:
            say(f"{spec.label}: blocked. {error}")
            report.append({"id": None, "spec": spec.label, "state": "blocked", "reason": str(error)})
            continue
        keep(build)
        report.append(build.to_json() | {"state": "ready", "python": str(build.python), "notes": build.notes})
        for note in build.notes:
            say(f"{spec.label}: {note}")
        for problem in toolkit_problems(build, found.cuda, found.devices) if found.cuda else ():
            say(problem)
        if not as_json:
            print(f"{spec.label}: ready ({build.version}, {build.platform}) at {build.python}", flush=True)
    if as_json:
        emit_json({"builds": report})
    if any(row["state"] == "blocked" for row in report):
        raise typer.Exit(1)


@builds.command("list")
def list_builds(context: typer.Context, as_json: Json = False) -> None:
    """List the installed builds. `own` is what no other build shares: the space that pruning it frees."""
    meter = DiskMeter()
    installed, total = installed_builds(meter), cache_size(meter)
    if _wants_json(context, as_json):
        emit_json(
            {"cache": str(cache_dir()), "bytes": total, "builds": [_to_json(cached) for cached in installed]}
        )
    elif installed:
        _print_table(installed)
        print(f"{_size(total)} on disk in {cache_dir()}, with downloads; builds share their common files.")
    else:
        print(f"No builds in {cache_dir()}. Install one with `vllm-repro builds install SPEC`.")


@builds.command()
def prune(
    context: typer.Context,
    specs: Annotated[list[str] | None, typer.Argument(metavar="SPEC", help="Specs or build ids.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every build.")] = False,
    unused_days: Annotated[
        float | None,
        typer.Option(min=0, show_default="14", help="Remove builds not used for this many days."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the named builds, or else those that are broken or long unused. Builds in use stay."""
    if bool(specs) + everything + (unused_days is not None) > 1:
        raise BadInput("Specs, --all and --unused-days each choose what to remove. Give only one of them.")
    days = 0 if everything else 14 if unused_days is None else unused_days
    try:
        pruned = prune_builds(specs or [], days, dry_run=dry_run)
    except OSError as error:
        raise Blocked(f"Cannot prune {cache_dir()}: {error}. Run this as the user who owns it.") from error
    if _wants_json(context, as_json):
        removed, in_use = ([_to_json(build) for build in part] for part in (pruned.removed, pruned.in_use))
        emit_json({"removed": removed, "in_use": in_use, "freed_bytes": pruned.freed, "dry_run": dry_run})
        return
    for build in pruned.removed:
        print(f"{'Would remove' if dry_run else 'Removed'} {build.label}")
    for build in pruned.in_use:
        print(f"Kept {build.label}: it is in use")
    if not (pruned.removed or pruned.in_use or everything):
        print(f"No build is broken or has been unused for {days:g} days. Name one, or give --all.")
    print(f"{'Would free' if dry_run else 'Freed'} {_size(pruned.freed)}.")


def _to_json(build: InstalledBuild) -> dict[str, Any]:
    facts = ("id", "version", "platform", "commit", "slim")
    return {name: getattr(build.manifest, name, None) for name in facts} | {
        "spec": build.label,
        "state": build.state,
        "in_use": build.in_use,
        "kept": build.is_kept,
        "last_used": build.last_used,
        "bytes": build.size,
        "own_bytes": build.own_size,
        "python": str(build.entry.python),
    }


def _print_table(installed: list[InstalledBuild]) -> None:
    rows = [("build", "version", "id", "size", "own", "last used", "state", "")]
    for build in installed:
        version, build_id = (build.manifest.version, build.manifest.id) if build.manifest else ("", "")
        state = "in use" if build.in_use and build.state == "ready" else build.state
        sizes = _size(build.size), _size(build.own_size)
        remarks = ["kept"] if build.is_kept else []
        if build.manifest and build.manifest.slim:
            remarks.append("slim: for simulated cards")
        rows.append((build.label, version, build_id, *sizes, build.last_used[:10], state, ", ".join(remarks)))
    # Plain columns, never wrapped: people copy specs and ids from here.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
