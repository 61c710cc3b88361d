from qpipe.cli import _common as cli


def targets(as_json: cli.Json = False) -> None:
    """List the targets, the boards and the presets."""
    from qpipe import targets
    from qpipe.report.views import terminal
    from qpipe.spec import merging
    from qpipe.spec.boards import boards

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
    known = [
        {
            "name": x.name,
            "target": x.target["name"],
            "clock": x.target.get("clock"),
            "flash": x.budget.get("flash"),
            "total_ram": x.budget.get("total_ram"),
        }
        for x in boards().values()
    ]
    if as_json:
        cli.show_json({"format": 1, "targets": rows, "boards": known, "presets": presets})
        return
    cells = [(row["name"], *(" ".join(row[key]) for key in ("schemes", "io", "options"))) for row in rows]
    cli.show(terminal.table([("target", "quantizer", "io", "options"), *cells], header=True).append("\n"))
    cells = [tuple(value or "" for value in board.values()) for board in known]
    cli.show(terminal.table([("init --board", "target", "clock", "flash", "RAM"), *cells], header=True).append("\n"))
    cli.show(terminal.table([("extends", ""), *((f"preset:{x['name']}", x["about"]) for x in presets)], header=True))
