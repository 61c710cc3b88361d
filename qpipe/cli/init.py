import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _common as cli
from qpipe.errors import UsageError

_TEMPLATE = """\
# yaml-language-server: $schema={schema}
qpipe: 1
name: {name}

model:
  source: {source}
  # args: {{classes: 10}}  # keyword arguments for the source
  {weights}
  {inputs}

data:
  # An .npz, .npy, .pt or .csv file, or a folder of those or of pictures, preprocessed as the device will.
  {calibration}
  # evaluation: {{path: validation, labels: folders, preprocess: {{mean: 0.5, std: 0.5}}}}

target: {target}  # `qpipe targets` lists the others
{quantizer}
# checks:  # `qpipe explain` lists them
#   accuracy: {{max_drop: 0.01}}
#   budget: {{pte: 256KiB, total_ram: 128KiB}}

# outputs: [c-api, html]
"""
_QUANTIZER = """
quantizer:
  scheme: a8w8
  io: float  # int8 saves the conversions on the CPU
"""


def init(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The model, such as model.py:Net or timm:resnet18.")],
    target: Annotated[
        str, typer.Option("--target", "-t", metavar="NAME", autocompletion=cli.target_names)
    ] = "ethos-u55-128",
    shapes: Annotated[
        list[str] | None, typer.Option("--input", metavar="1,3,96,96", help="An input's shape; may be repeated.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="A checkpoint.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Calibration samples.")] = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The spec to write.")] = Path("qpipe.yaml"),
    as_json: cli.Json = False,
) -> None:
    """Write a commented starter spec."""
    text = _starter(source, target, shapes or [], weights, data, out)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}", hint="choose another --out") from None
    if as_json:
        cli.show_json({"format": 1, "status": "passed", "spec": str(out)})
    else:
        cli.show(f"wrote {out}; look it over, then run `qpipe build {out}`")


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w./:+-]*\w", text) and text.lower() not in ("null", "true", "false")
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _shape(text: str) -> list[int]:
    if not re.fullmatch(r"\[?\s*\d+(\s*[,x ]\s*\d+)*\s*\]?", text):
        raise UsageError(f'--input is "{text}"', hint="write a shape like 1,3,96,96")
    return [int(size) for size in re.findall(r"\d+", text)]


def _starter(source: str, target: str, shapes: list[str], weights: Path | None, data: Path | None, out: Path) -> str:
    """Fills in the template and validates the result, so that `validate` never refuses what `init` wrote."""
    from qpipe.c_api.literals import identifier
    from qpipe.pipeline import project
    from qpipe.spec import merging, reader
    from qpipe.spec.target_section import TargetSpec
    from qpipe.spec.validate import validate
    from qpipe.text import display

    out = project.absolute(out)

    def from_spec(path: str | Path) -> str:
        return os.path.relpath(path, out.parent)

    kind = validate(TargetSpec, reader.parse(json.dumps({"name": target}), "--target", out.parent)).kind
    file = re.fullmatch(r"(.+\.(?:py|pt2))(:.*)?", source)
    inputs = ", ".join(f"{{shape: {_shape(shape)}}}" for shape in shapes)
    text = _TEMPLATE.format(
        schema=(merging.shipped("schemas") / "spec.schema.json").as_uri(),
        name=_scalar(
            identifier(Path(file[1]).stem if file and not file[2] else source.rpartition(":")[2].partition(".")[0])
        ),
        source=_scalar(from_spec(file[1]) + (file[2] or "") if file else source),
        weights=f"weights: {_scalar(from_spec(weights))}" if weights else "# weights: checkpoint.pt",
        inputs=f"inputs: [{inputs}]"
        if inputs
        else "# inputs: [{shape: [1, 3, 96, 96]}]  # needed unless the source gives example inputs",
        calibration=f"calibration: {_scalar(from_spec(data))}"
        if data
        else "calibration: random  # for a first try only",
        target=kind.name,
        quantizer=_QUANTIZER if kind.schemes else "",
    )
    project.from_tree(out, merging.expand(reader.parse(text, display(out), out.parent)))
    return text
