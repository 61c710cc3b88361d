from pathlib import Path
from typing import Annotated, Any

import typer

from qpipe.cli import _actions as actions
from qpipe.cli import _common as cli
from qpipe.errors import QpipeError, UsageError


def build(
    specs: cli.SpecArguments,
    out: cli.Out = None,
    settings: cli.Set = None,
    strict: cli.Strict = False,
    no_cache: cli.NoCache = False,
    lock: Annotated[bool, typer.Option("--lock", help="Write a lock file beside the spec.")] = False,
    locked: Annotated[bool, typer.Option("--locked", help="Exit 3 unless the build matches its lock file.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Build again whenever an input changes.")] = False,
    jobs: cli.Jobs = None,
    dump_graphs: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the graph after each pass.")] = None,
    verbose: cli.Verbose = False,
    as_json: cli.Json = False,
) -> None:
    """Compile a spec to a .pte, and verify it. With several specs, each goes to its own folder under --out."""
    from qpipe.pipeline import early_start

    early_start.start_worker(cache=not no_cache, jobs=jobs)
    from qpipe import api
    from qpipe.outputs import refusal
    from qpipe.pipeline import project
    from qpipe.pipeline.builder import Build
    from qpipe.pipeline.session import Session
    from qpipe.pipeline.watch import Watcher
    from qpipe.report.views import terminal

    watcher = Watcher(specs) if watch else None

    def build_one(work: Build) -> tuple[Any, int]:
        def folder(given: Path) -> Path:
            return given if len(specs) == 1 else given / work.spec.name

        if watcher:
            watcher.add(work)
        try:
            dumps = folder(dump_graphs) if dump_graphs else None
            report = api.finish(work, folder(out) if out else Path("build", work.spec.name), lock, locked, dumps)
        except QpipeError as error:
            return cli.report_error(error), error.exit_status
        finally:
            if watcher:
                watcher.add(work)  # for the modules that it has imported
        if not as_json:
            cli.show(terminal.summary(report))
        actions.tell_result(
            report, f"{report.name} for {report.target}", work.project.path, work.spec.model.source.folder
        )
        return report, int(not report.passed)

    def build_all() -> int:
        with refusal.while_loading(specs, settings or (), out):
            projects = [project.load(spec, settings or ()) for spec in specs]
        names = [loaded.spec.name for loaded in projects]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(
                f'two specs are named "{repeated}", so they would share a folder', hint="give each its own `name:`"
            )
        with Session(cache=not no_cache, jobs=jobs, progress=cli.progress(verbose)) as session:
            builds = (Build(loaded, session, strict=strict, dump=bool(dump_graphs)) for loaded in projects)
            documents, statuses = zip(*map(build_one, builds), strict=True)
        if as_json:
            overall = ("passed", "failed", "error")[min(max(statuses), 2)]
            cli.show_json(documents[0] if len(specs) == 1 else {"format": 1, "status": overall, "builds": documents})
        return int(max(statuses))

    if watch and as_json:
        raise UsageError("--watch prints many results, and --json promises one")
    while watcher:
        try:
            build_all()
        except QpipeError as error:
            cli.report_error(error)
            watcher.add_error(error)
        cli.show("watching for changes; Ctrl-C stops", stderr=True)
        watcher.wait()
    raise typer.Exit(build_all())
