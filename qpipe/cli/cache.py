from typing import Annotated

import typer

from qpipe.cli import _common as cli

app = typer.Typer(help="Manage the cache.", no_args_is_help=True)


def _tell(as_json: bool) -> None:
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


@app.command()
def info(as_json: cli.Json = False) -> None:
    """Show where the cache is, and how large."""
    with cli.exit_statuses(as_json):
        _tell(as_json)


@app.command()
def prune(
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="By default QPIPE_CACHE_SIZE, or 10GiB.")] = None,
    as_json: cli.Json = False,
) -> None:
    """Remove the entries used longest ago, until the cache fits a size."""
    from qpipe.cache import store
    from qpipe.pipeline.session import cache_limit, parse_size

    with cli.exit_statuses(as_json):
        store.Store(store.default_folder()).prune(parse_size(max_size, "--max-size") if max_size else cache_limit())
        _tell(as_json)


@app.command()
def push(as_json: cli.Json = False) -> None:
    """Send what QPIPE_REMOTE_CACHE lacks to it."""
    import tempfile
    from pathlib import Path

    from qpipe.cache import remote, store

    with cli.exit_statuses(as_json), tempfile.TemporaryDirectory(prefix="qpipe-") as scratch:
        shared = remote.Remote.configured()
        sent = remote.push(store.Store(store.default_folder()), shared, Path(scratch))
        assert shared
        if as_json:
            cli.show_json({"format": 1, "remote": shared.shown, "entries": len(sent)})
        else:
            cli.show(f"{shared.shown}: {len(sent)} new {'entry' if len(sent) == 1 else 'entries'}")


@app.command()
def clear(as_json: cli.Json = False) -> None:
    """Remove every entry."""
    from qpipe.cache import store

    with cli.exit_statuses(as_json):
        store.Store(store.default_folder()).clear()
        _tell(as_json)
