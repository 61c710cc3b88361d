from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _common as cli


def info(as_json: cli.Json = False) -> None:
    """Show where the cache is, and how large."""
    from qpipe.cache import store
    from qpipe.pipeline.session import cache_limit
    from qpipe.report.views import terminal

    folder = store.default_folder()
    usage = store.Store(folder).usage()
    total, limit = sum(usage.values()), cache_limit()
    if as_json:
        cli.show_json({"format": 1, "path": str(folder), "entries": len(usage), "bytes": total, "limit_bytes": limit})
    else:
        cli.show(f"{folder}: {len(usage)} entries, {terminal.size(total)} of at most {terminal.size(limit)}")


def prune(
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="By default QPIPE_CACHE_SIZE, or 10GiB.")] = None,
    as_json: cli.Json = False,
) -> None:
    """Remove the entries used longest ago, until the cache fits a size."""
    from qpipe.cache import store
    from qpipe.pipeline.session import cache_limit, parse_size

    store.Store(store.default_folder()).prune(parse_size(max_size, "--max-size") if max_size else cache_limit())
    info(as_json)


def push(
    specs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SPEC]...", help="Specs or sweep specs. By default those of this project."),
    ] = None,
    as_json: cli.Json = False,
) -> None:
    """Send to QPIPE_REMOTE_CACHE what the last builds of some specs used, their samples included."""
    import tempfile

    from qpipe.cache import builds, remote, store
    from qpipe.errors import UsageError
    from qpipe.text import display

    with tempfile.TemporaryDirectory(prefix="qpipe-") as scratch:
        shared, local = remote.writable(), store.Store(store.default_folder())
        used = {spec: builds.entries_of(local, spec) for spec in specs or builds.specs_of_project(local, Path.cwd())}
        if unbuilt := [spec for spec, entries in used.items() if not entries]:
            raise UsageError(f"the cache has no build of {display(unbuilt[0])}", hint="build it, and then push")
        if not used:
            cli.show("warning: the cache has no build of this folder's project; name the specs to push", stderr=True)
        sent = remote.push(local, [entry for entries in used.values() for entry in entries], shared, Path(scratch))
        if as_json:
            names = [str(spec.absolute()) for spec in used]
            cli.show_json({"format": 1, "remote": shared.shown, "entries": len(sent), "specs": names})
        else:
            of = f" of {', '.join(map(display, used))}" if used else ""
            cli.show(f"{shared.shown}: {len(sent)} new {'entry' if len(sent) == 1 else 'entries'}{of}")


def clear(as_json: cli.Json = False) -> None:
    """Remove every entry."""
    from qpipe.cache import store

    store.Store(store.default_folder()).clear()
    info(as_json)
