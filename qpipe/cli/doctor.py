import typer

from qpipe.cli import _common as cli
from qpipe.errors import ToolError


def doctor(as_json: cli.Json = False) -> None:
    """Test the installation, with a small build. Exits 3 if something that every build needs is missing."""
    from qpipe.host import doctor
    from qpipe.pipeline import smoke_test
    from qpipe.report.views import terminal

    results = [*doctor.examine(), smoke_test.run()]
    healthy = all(result.status != "failed" for result in results)
    if as_json:
        cli.show_json({"format": 1, "status": "passed" if healthy else "failed", "checks": results})
    else:
        cli.show(terminal.table((result.name, result.status, result.detail) for result in results))
    raise typer.Exit(0 if healthy else ToolError.exit_status)
