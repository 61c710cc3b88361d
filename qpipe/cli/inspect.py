from qpipe.cli import _common as cli


def inspect(pte: cli.PteArgument, method: cli.Method = None, as_json: cli.Json = False) -> None:
    """Show a .pte's methods, inputs and outputs, operators, delegates and memory."""
    from qpipe.pipeline import audit, project
    from qpipe.pipeline.session import Session
    from qpipe.report.views import inspection

    with Session() as session:
        described = inspection.describe(audit.read(project.absolute(pte), session), method)
        if as_json:
            cli.show_json(described)
        else:
            cli.show(inspection.render(described, pte.name))
