from qpipe.cli import _common as cli


def plan(spec: cli.SpecArgument, settings: cli.Set = None, as_json: cli.Json = False) -> None:
    """Show which stages a build would run, and which input changed."""
    from qpipe.cache import store
    from qpipe.pipeline import plan, project
    from qpipe.report.views import terminal

    stages = plan.plan(project.load(spec, settings or ()), store.Store(store.default_folder()))
    if as_json:
        cli.show_json({"format": 1, "stages": stages})
    else:
        cli.show(terminal.table((x.name, "cached" if x.cached else "runs", "; ".join(x.reasons)) for x in stages))
        if any(why.endswith(plan.ALWAYS) for stage in stages for why in stage.reasons):
            cli.show("the cached stages run too if your code gives something else than last time")
