import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qpipe.cli import _common as cli
from qpipe.errors import UsageError

if TYPE_CHECKING:
    from qpipe.spec.boards import BoardPreset
    from qpipe.spec.target_section import TargetSpec

_DEFAULT_TARGET = "ethos-u55-128"
_TEMPLATE = """\
# yaml-language-server: $schema={schema}
qpipe: 1
name: {name}

model:
  source: {source}
{model}

data:
  # An .npz, .npy, .pt or .csv file, or a folder of those or of pictures, preprocessed as the device will.
  {calibration}
  # evaluation: {{path: validation, labels: folders, preprocess: {{mean: 0.5, std: 0.5}}}}

{target}
{quantizer}
{checks}

# outputs: [{outputs}]
"""
_QUANTIZER = """
quantizer:
  # scheme: a8w8  # without one, the build adds 16 bits where accuracy needs them and the target has them
  io: {io}
"""
_FLOAT_IO = "float  # int8 saves the conversions on the CPU"
_INT8_IO = "int8  # the C interface converts floats for you; write float if an output needs finer steps"
_ROOM = "Your own application needs flash and RAM too"
_CHECKS = """\
# checks:  # `qpipe explain` lists them
#   accuracy: {{max_drop: 0.01}}
#   budget: {{{size}: 256KiB, total_ram: 128KiB}}"""
_BOARD_CHECKS = """\
checks:  # `qpipe explain` lists them
  # accuracy: {{max_drop: 0.01}}
  # These budgets give the model the whole board.
  # {room}, so lower them to what it can spare.
  budget: {{{budget}}}"""


def _board_names() -> list[str]:
    from qpipe.spec.boards import boards

    return list(boards())


def init(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The model, such as model.py:Net or model.onnx.")],
    target: Annotated[
        str | None,
        typer.Option(
            "--target", "-t", metavar="NAME", autocompletion=cli.target_names, help=f"By default {_DEFAULT_TARGET}."
        ),
    ] = None,
    board: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", autocompletion=_board_names, help="A board from `qpipe targets`, in place of --target."
        ),
    ] = None,
    runtime: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="standalone or executorch. By default standalone, for a Cortex-M or a board."
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None, typer.Option("--input", metavar="1,3,96,96", help="An input's shape; may be repeated.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="A checkpoint.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Calibration samples.")] = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The spec to write.")] = Path("qpipe.yaml"),
    as_json: cli.Json = False,
) -> None:
    """Write a commented starter spec."""
    from qpipe.spec import boards

    if board is not None and target is not None:
        raise UsageError("--board and --target both choose the hardware", hint="give one of them")
    preset = None if board is None else boards.find(board)
    section = _section(preset.target["name"] if preset else _DEFAULT_TARGET if target is None else target, "--target")
    runtime = _proposed_runtime(section, preset) if runtime is None else runtime
    section = _section(section.name, "--runtime", runtime=runtime)
    text = _starter(source, section, preset, shapes or [], weights, data, out)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}", hint="choose another --out") from None
    if as_json:
        cli.show_json(
            {"format": 1, "status": "passed", "spec": str(out), "target": section.name, "runtime": section.runtime}
        )
    else:
        cli.show(f"wrote {out}; look it over, then run `qpipe build {out}`")


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w./:+-]*\w", text) and text.lower() not in ("null", "true", "false")
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _shape(text: str) -> list[int]:
    if not re.fullmatch(r"\[?\s*\d+(\s*[,x ]\s*\d+)*\s*\]?", text):
        raise UsageError(f'--input is "{text}"', hint="write a shape like 1,3,96,96")
    return [int(size) for size in re.findall(r"\d+", text)]


def _section(name: str, flag: str, **keys: str) -> "TargetSpec":
    from qpipe.spec import reader
    from qpipe.spec.target_section import TargetSpec
    from qpipe.spec.validate import validate

    return validate(TargetSpec, reader.parse(json.dumps({"name": name, **keys}), flag, Path.cwd()))


def _can_be_standalone(section: "TargetSpec") -> bool:
    """A plugin's board may have a backend of its own, which the standalone runtime would replace."""
    from qpipe import targets

    kind = targets.find(section.name)
    chip = kind and targets.built_in(kind.chip)
    return bool(kind and chip and chip.backend == kind.backend and targets.under("standalone", kind))


def _proposed_runtime(section: "TargetSpec", board: "BoardPreset | None") -> str:
    # Scripts from earlier releases count on a .pte from `--target` with an NPU.
    keeps_pte = section.kind.npu and not board
    return "standalone" if _can_be_standalone(section) and not keeps_pte else section.runtime


def _target(section: "TargetSpec", board: "BoardPreset | None") -> str:
    """Spells out a board's keys, and does not extend its preset, so that the user sees them and can change them."""
    lines = [f"# {comment}" for comment in board.comments] if board else []
    lines += ["target:", f"  name: {section.kind.name}  # `qpipe targets` lists the others"]
    if section.is_standalone:
        lines.append("  runtime: standalone  # plain C; write executorch for a .pte, if your firmware has that runtime")
    elif _can_be_standalone(section):
        lines.append(f"  runtime: {section.runtime}  # a .pte; write standalone for plain C that needs no runtime")
    elif section.runtime != "executorch":
        lines.append(f"  runtime: {section.runtime}")
    if board:
        lines += [f"  {key}: {value}" for key, value in board.target.items() if key != "name"]
    if section.is_standalone and not (board and "clock" in board.target):
        lines.append("  # clock: 80MHz  # turns cycles into milliseconds")
    return "\n".join(lines)


def _checks(section: "TargetSpec", board: "BoardPreset | None") -> str:
    if board and board.budget:
        return _BOARD_CHECKS.format(
            room=_ROOM, budget=", ".join(f"{key}: {size}" for key, size in board.budget.items())
        )
    if section.is_standalone:
        return f"{_CHECKS.format(size='flash')}\n# {_ROOM}, so leave it room."
    return _CHECKS.format(size="pte")


def _model(shapes: list[str], weights: str | None, is_imported: bool) -> str:
    lines = [f"weights: {_scalar(weights)}"] if weights else []
    if not is_imported:
        lines = ["# args: {classes: 10}  # keyword arguments for the source", *(lines or ["# weights: checkpoint.pt"])]
    inputs = ", ".join(f"{{shape: {_shape(shape)}}}" for shape in shapes)
    when = "if the file leaves a size open" if is_imported else "unless the source gives example inputs"
    lines.append(f"inputs: [{inputs}]" if inputs else f"# inputs: [{{shape: [1, 3, 96, 96]}}]  # needed {when}")
    return "\n".join(f"  {line}" for line in lines)


def _starter(
    source: str,
    section: "TargetSpec",
    board: "BoardPreset | None",
    shapes: list[str],
    weights: Path | None,
    data: Path | None,
    out: Path,
) -> str:
    """Fills in the template and validates the result, so that `validate` never refuses what `init` wrote."""
    from qpipe.c_api.literals import identifier
    from qpipe.pipeline import project
    from qpipe.spec import merging, reader
    from qpipe.text import display

    out = project.absolute(out)

    def from_spec(path: str | Path) -> str:
        return os.path.relpath(path, out.parent)

    file = re.fullmatch(r"(.+\.(?:py|pt2|onnx|tflite))(:.*)?", source)
    # A .pt2 may be quantized already, with ports of any width.
    has_int8_ports = section.is_standalone and not (file and file[1].endswith(".pt2"))
    is_imported = source.endswith((".onnx", ".tflite"))
    text = _TEMPLATE.format(
        schema=(merging.shipped("schemas") / "spec.schema.json").as_uri(),
        name=_scalar(
            identifier(Path(file[1]).stem if file and not file[2] else source.rpartition(":")[2].partition(".")[0])
        ),
        source=_scalar(from_spec(file[1]) + (file[2] or "") if file else source),
        model=_model(shapes, from_spec(weights) if weights else None, is_imported),
        calibration=f"calibration: {_scalar(from_spec(data))}"
        if data
        else "calibration: random  # for a first try only" + ("; a quantized file needs none" if is_imported else ""),
        target=_target(section, board),
        quantizer=_QUANTIZER.format(io=_INT8_IO if has_int8_ports else _FLOAT_IO) if section.kind.schemes else "",
        checks=_checks(section, board),
        outputs="html" if section.is_standalone else "c-api, html",
    )
    project.from_tree(out, merging.expand(reader.parse(text, display(out), out.parent)))
    return text
