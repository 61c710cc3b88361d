"""The replay tool tells a refactoring from a change to a program."""

from pathlib import Path

from benchmarks import replay


def test_it_names_the_builds_whose_bytes_have_changed(spec, capsys):
    files = [str(spec(file=name)) for name in ("kept.yaml", "edited.yaml")]
    assert replay.main(["record", "builds.json", *files]) == 0
    assert replay.main(["check", "builds.json"]) == 0
    spec(file="edited.yaml", target="cortex-m4")
    capsys.readouterr()
    assert replay.main(["check", "builds.json"]) == 1
    printed = capsys.readouterr().out
    assert f"same {Path('kept.yaml').absolute()}" in printed
    assert f"CHANGED {Path('edited.yaml').absolute()}" in printed
    assert "model.pte: " in printed
