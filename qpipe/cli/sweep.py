from typing import Annotated

import typer

from qpipe.cli import _common as cli


def sweep(
    spec: cli.SpecArgument,
    out: cli.Out = None,
    jobs: cli.Jobs = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the trials on a Dask cluster.")] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run part I of N, counting from 1; `qpipe merge` joins them.")
    ] = None,
    strict: cli.Strict = False,
    no_cache: cli.NoCache = False,
    verbose: cli.Verbose = False,
    as_json: cli.Json = False,
) -> None:
    """Build many variants of a spec, and mark the best."""
    from qpipe.pipeline import early_start

    if not scheduler:
        early_start.start_worker(cache=not no_cache, jobs=jobs)
    from qpipe import api
    from qpipe.sweep import tables

    progress = cli.progress(verbose, steps=verbose)
    result = api.sweep(
        spec,
        out=out,
        jobs=jobs,
        scheduler=scheduler,
        shard=shard,
        strict=strict,
        cache=not no_cache,
        progress=progress,
    )
    if as_json:
        cli.show_json(result)
    else:
        cli.show(tables.summary(result))
    raise typer.Exit(int(not result.passed))
