import typer

from qpipe.cli import _common as cli
from qpipe.errors import QpipeError


def validate(specs: cli.SpecArguments, settings: cli.Set = None, as_json: cli.Json = False) -> None:
    """Check specs or sweep specs, without loading the model."""
    from qpipe.pipeline import project
    from qpipe.spec import merging
    from qpipe.sweep import space

    results, status = [], 0
    for spec in specs:
        try:
            if merging.read_map(project.absolute(spec)).child("axes"):
                description = space.load(project.absolute(spec)).describe()
            else:
                description = f"builds for {project.load(spec, settings or ()).spec.target.name}"
        except QpipeError as error:
            results.append({"spec": str(spec), **cli.report_error(error)})
            status = max(status, error.exit_status)
        else:
            results.append({"spec": str(spec), "format": 1, "status": "passed"})
            cli.show(f"{spec} is valid: {description}", stderr=as_json)
    if as_json:
        cli.show_json(
            results[0]
            if len(results) == 1
            else {"format": 1, "status": "error" if status else "passed", "specs": results}
        )
    raise typer.Exit(status)
