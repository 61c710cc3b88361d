from qpipe.cli import _common as cli


def trace(
    spec: cli.SpecArgument,
    method: cli.Method = None,
    settings: cli.Set = None,
    verbose: cli.Verbose = False,
    as_json: cli.Json = False,
) -> None:
    """Show each layer's error, saturation, place and cycles, and an override if accuracy falls short."""
    from qpipe.pipeline import project, steps
    from qpipe.pipeline.builder import Build
    from qpipe.pipeline.session import Session
    from qpipe.pipeline.tuner import Tuner
    from qpipe.report.views import tracing

    with Session(progress=cli.progress(verbose)) as session:
        build = Tuner(Build(project.load(spec, settings or ()), session, stop_early=False)).tune()
        verdict = build.verify()
        facts = build.need(steps.trace).only(build.need(steps.serialize).choose(method))
        rules = tracing.suggestion(facts, build.spec, verdict.findings)
        if as_json:
            cli.show_json(tracing.document(facts, rules))
        else:
            cli.show(tracing.render(facts, rules))
