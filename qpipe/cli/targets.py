from qpipe.cli import _common as cli


def targets(as_json: cli.Json = False) -> None:
    """List the targets and the presets."""
    from qpipe import targets
    from qpipe.report.views import terminal
    from qpipe.spec import merging

    rows = [
        {
            "name": x.name,
            "schemes": [*x.schemes, "none"] if x.runs_float else x.schemes,
            "io": x.io,
            "options": x.options,
        }
        for x in targets.targets().values()
    ]
    presets = [
        {"name": name, "about": file.read_text().partition("\n")[0].lstrip("# ")}
        for name, file in merging.presets().items()
    ]
    if as_json:
        cli.show_json({"format": 1, "targets": rows, "presets": presets})
        return
    cells = [(row["name"], *(" ".join(row[key]) for key in ("schemes", "io", "options"))) for row in rows]
    cli.show(terminal.table([("target", "quantizer", "io", "options"), *cells], header=True).append("\n"))
    cli.show(terminal.table([("extends", ""), *((f"preset:{x['name']}", x["about"]) for x in presets)], header=True))
