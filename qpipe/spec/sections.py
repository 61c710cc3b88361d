"""Defines the spec's data model. Field docstrings become the JSON Schema and the manual's reference."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from qpipe import targets
from qpipe.errors import Invalid
from qpipe.spec.fields import (
    Arguments,
    ExistingFile,
    ExistingPath,
    Labels,
    Listed,
    Lower,
    Reference,
    Section,
    existing_path,
)
from qpipe.spec.inputs import InputSpec, require_possible
from qpipe.spec.interface_section import FORWARD, InterfaceSpec, joined, key_of
from qpipe.spec.quantizer_section import QuantizerSpec, Recover, Rule
from qpipe.spec.target_section import TargetSpec

Goal = Literal["cycles", "ram", "flash"]
Package = Literal["zephyr", "cmsis-pack", "arduino"]
Output = Literal["c-array", "c-api", "model-pte-header", "bundled", "etrecord", "html", "junit", "validation", Package]


def _file_name(name: str) -> str:
    if not name.strip(". ") or re.search(r"[/\\\x00-\x1f\ud800-\udfff]", name) or len(name.encode()) > 200:
        raise Invalid(f"{name!r} cannot be a file name", "leave out slashes and control characters")
    return name


def _version(version: Any) -> Any:
    if version not in (1, "1") or version is True:
        raise Invalid(f"this qpipe reads format 1, not {version!r}", "write qpipe: 1, or upgrade qpipe")
    return 1


def _command(text: Any) -> Any:
    """A bare name is looked for on the PATH, and any other is a path like the spec's others."""
    return str(existing_path(text)) if isinstance(text, str) and "/" in text else text


def _port(text: str) -> str:
    if not text.startswith("/") or not text.isprintable():
        raise Invalid(f"{text!r} is not the path of a serial port", "write it in full, such as /dev/ttyACM0")
    return text


FileName = Annotated[str, AfterValidator(_file_name)]
LinkerSection = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.]+$")]
Command = Annotated[str, Field(min_length=1), BeforeValidator(_command)]
FormatVersion = Annotated[Literal[1], BeforeValidator(_version)]


class ModelSpec(Section):
    """Says which model to build."""

    source: Reference
    """The model comes from `file.py:name`, `package.module:name`, `file.pt2`, `file.onnx`, `file.tflite`,
    `timm:NAME`, `torchvision:NAME`, or a `file.py` that defines `ModelUnderTest` and `ModelInputs`. A name gives a
    module, or `(module, example_inputs)`."""
    args: Arguments = {}
    """The source is called with these keyword arguments."""
    weights: ExistingFile | None = None
    """The weights are loaded from this safetensors file or torch checkpoint."""
    inputs: list[InputSpec] = []
    """Each entry declares one input. None is needed if the source gives example inputs."""
    until: Annotated[list[str], Listed] = []
    """The program ends at these modules, and their results are its outputs. In a file, it names tensors too."""
    depends: Annotated[list[ExistingPath], Listed] = []
    """List any further files and folders that your code imports or reads. They count for `hermetic`, `--watch` and lock
    files, and are sent to Dask workers."""
    hermetic: bool = False
    """Set this to state that the code of the model, the data, the metric and your fixes reads only the files that the
    spec names, `depends` included. That code then need not run again until one of them changes."""

    @property
    def is_imported(self) -> bool:
        """Tells whether the source is a file of another framework."""
        return bool(self.source.file and self.source.file.suffix in (".onnx", ".tflite"))

    @model_validator(mode="after")
    def _suits_the_source(self) -> Self:
        for key in ("args", "weights") if self.is_imported else ():
            if getattr(self, key):
                raise Invalid(f"{self.source} holds the whole model, so it takes no {key}", "remove that", (key,))
        for at, declared in enumerate(self.inputs):
            if declared.value is not None and not self.is_imported:
                hint = "give the parameter a default in `forward`"
                raise Invalid(
                    "only an input of an .onnx or .tflite file can have a value", hint, ("inputs", at, "value")
                )
        return self


class Preprocess(Section):
    """Turns a picture into a tensor: resize, crop the centre, divide by 255, subtract `mean`, divide by `std`."""

    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The picture is resized to this shorter side, or to `[height, width]`. By default it just covers the crop."""
    fit: Annotated[Literal["stretch", "cover", "contain"], Lower] = "stretch"
    """With a `resize` of `[height, width]`, `stretch` changes the proportions, `cover` keeps them and covers that size,
    and `contain` keeps them and fits within it. The border that `contain` leaves has the colour `mean`."""
    crop: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The centre is cropped to this side, or to `[height, width]`. It defaults to the input's size."""
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic"], Lower] = "bilinear"
    """Resizing uses this filter."""
    mean: Annotated[list[float], Listed] = [0.0]
    """This is subtracted after the division by 255. Give one value, or one per channel."""
    std: Annotated[list[PositiveFloat], Listed] = [1.0]
    """The result is divided by this. Give one value, or one per channel."""


class DataSpec(Section):
    """Describes a set of samples."""

    path: ExistingPath | None = None
    """The samples are in an .npz, .npy, .pt or .csv file, a folder of those, or a folder of pictures or WAV files."""
    source: Reference | None = None
    """This function, iterable or Dataset gives the samples."""
    args: Arguments = {}
    """`source` is called with these keyword arguments."""
    random: bool = False
    """The samples are drawn from a normal distribution. Accuracy then means nothing."""
    limit: PositiveInt | None = None
    """Only this many samples are used, from all over the data. For a model with state they are whole sequences, or the
    start of the only one."""
    labels: Labels | None = None
    """Name the array, key or CSV column that holds the labels, or write `first` or `last`. For a folder you can also
    name a .csv file of file names and labels, or write `folders`: the class folders are then numbered in sorted order,
    or by their names if all are numbers. For `source`, any name says that the label comes last in each sample."""
    columns: Annotated[list[str], Listed] = []
    """These CSV columns or arrays make the inputs, in order. Write names, numbers from 1, or ranges such as `a..f`. For
    a .csv file of labels, name its column of file names and its column of labels."""
    header: bool | None = None
    """This says whether a CSV file's first row names its columns. It is needed only if that row could be a sample."""
    sequences: bool = False
    """For a model with state, this makes each file, or each item from `source`, a sequence that starts from the initial
    state. An array of the shape `(sequences, length, ...)` is recognised without it."""
    sample_rate: PositiveInt | None = None
    """The model takes WAV files at this rate, in Hz. If it is given, files need not be as long as the input."""
    preprocess: Preprocess | None = None
    """Pictures are prepared in this way. A timm or torchvision model supplies its own defaults."""

    @model_validator(mode="before")
    @classmethod
    def _path_or_not(cls, data: Any) -> Any:
        """Moves `random` or a reference to code out of `path`, where the shorthand puts whatever it is given."""
        text = data.get("path") if isinstance(data, dict) else None
        if isinstance(text, str) and text.lower() == "random":
            return data | {"path": None, "random": True}
        if isinstance(text, str) and re.fullmatch(r"(.+\.py|[\w.]{2,}):[\w.]+", text):
            return data | {"path": None, "source": text}
        return data

    @model_validator(mode="before")
    @classmethod
    def _label_file(cls, data: Any) -> Any:
        """Looks for a file of labels relative to the spec, like any path, and then among the samples."""
        name = data.get("labels") if isinstance(data, dict) else None
        if not (isinstance(name, str) and name.lower().endswith((".csv", ".tsv"))):
            return data
        try:
            return data | {"labels": existing_path(name)}
        except Invalid as error:
            with suppress(Invalid):
                if (file := existing_path(data.get("path")) / name).is_file():
                    return data | {"labels": file}
            raise Invalid(str(error), error.hint, ("labels",)) from None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(map(bool, (self.path, self.source, self.random))) != 1:
            raise Invalid("give exactly one of path, source and random", "set an inherited one to null")
        return self


class DataSection(Section):
    """Names the samples to calibrate on, and other samples to judge the result on."""

    calibration: DataSpec | None = None
    """These samples set the ranges of the activations. Quantizing requires them."""
    evaluation: DataSpec | None = None
    """The build is verified on these held-out samples, or without them on the calibration samples."""


class MethodSpec(Section):
    """Declares an entry point beside `forward`."""

    inputs: list[InputSpec] = []
    """The inputs are declared as in `model.inputs`. A method such as `reset` has none."""
    data: DataSection = DataSection()
    """The method is calibrated and verified on these samples."""
    interface: InterfaceSpec = InterfaceSpec()


def _methods(given: Any) -> Any:
    """Checks the names of the methods, and reads a bare `reset:` as `reset: {}`."""
    if not isinstance(given, dict):
        return given
    for name in given:
        if name == FORWARD:
            raise Invalid("every program has forward", "its inputs go under model, and its samples under data", (name,))
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            raise Invalid(f'"{name}" cannot name a method', "use letters, digits and underscores, as C does", (name,))
    return {name: {} if method is None else method for name, method in given.items()}


class PartitionerSpec(Section):
    """Decides what goes to the accelerator."""

    keep_on_cpu: list[Rule] = []
    """The operators that match these rules run in float on the CPU."""


def _fix(text: Any) -> Any:
    return Reference.parse(text) if isinstance(text, str) and (":" in text or text.endswith(".py")) else text


class FixesSpec(Section):
    """Chooses the repairs for the toolchain's known faults."""

    auto: bool = True
    """Every fix that suits the target is applied."""
    enable: Annotated[list[Annotated[Annotated[str, Lower] | Reference, BeforeValidator(_fix)]], Listed] = []
    """These fixes are applied. Give their names, or `file.py:name` for your own."""
    disable: Annotated[list[Annotated[str, Lower]], Listed] = []
    """The fixes with these names are left out."""
    options: dict[str, Arguments] = {}
    """Each entry sets the options of the fix with that name."""


class CheckSpec(Section):
    """Holds a check's severity and options, which the check itself validates."""

    model_config = ConfigDict(extra="allow")


class VerifySpec(Section):
    """Says how the built program is run to verify it."""

    enabled: bool = True
    """If this is false, every check that needs to run the program is skipped."""
    metric: Reference | None = None
    """This function of `(outputs, labels)` replaces top-1 accuracy. Higher is better."""
    command: list[str] = []
    """This command runs the program with your own runner. It has the placeholders `{input}`, `{output}` and `{pte}`,
    or for a standalone program `{sources}`, which is the folder of its C files."""
    port: Annotated[str, AfterValidator(_port)] | None = None
    """A board on this serial port, such as `/dev/ttyACM0`, runs the firmware of the output `validation`."""
    baud: Annotated[int, Field(ge=300, le=100_000_000)] = 115200
    """The port runs at this rate, with 8 data bits, no parity and one stop bit."""
    timeout: PositiveFloat | None = None
    """Each call of `command`, and each answer of the board, may take this many seconds. By default a command gets 600,
    and a board 10 and one more for every 4 million estimated cycles."""
    samples: PositiveInt = 8
    """This many samples go through `command`, and to the board."""


class FirmwareSpec(Section):
    """Configures the generated C, and what firmware may count on."""

    compiler: Command | None = None
    """For a standalone program, this compiler links the firmware that is measured and run, such as `arm-none-eabi-gcc`.
    By default it is the clang that qpipe installs."""
    weights: Annotated[Literal["embedded", "separate"], Lower] = "embedded"
    """A standalone program's weights are part of its C, or a file whose address firmware passes to `init`."""
    section: LinkerSection | None = None
    """The program's array, or a standalone program's weights, go into this linker section."""
    alignment: Literal[16, 32, 64, 128, 256, 512, 1024, 2048, 4096] = 16
    """The array is aligned to this many bytes."""
    arena_section: LinkerSection | None = None
    """With `c-api`, the arena and the method allocator go into this linker section."""
    temp_section: LinkerSection | None = None
    """With `c-api`, the temporary allocator, which holds the NPU's scratch, goes into this linker section."""
    overlay: bool = False
    """The arena starts where the NPU's scratch does, so that inputs and outputs are not stored twice. This changes
    nothing for a target without such a scratch."""
    constant_methods: bool = True
    """A program with integer inputs or outputs gets methods that return their scales. The headers have the scales
    too."""


class Spec(Section):
    """Describes one build."""

    qpipe: FormatVersion
    """The spec is written in this version of the format."""
    name: FileName = "model"
    """The program and its folder get this name, which defaults to the stem of the spec's file."""
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    """This seeds the model's initialisation and every random sample."""
    model: ModelSpec
    methods: Annotated[dict[str, MethodSpec], BeforeValidator(_methods)] = {}
    """Each entry adds an entry point, named as on the module. All share its weights and its buffers."""
    data: DataSection = DataSection()
    target: TargetSpec
    quantizer: QuantizerSpec | Literal["none"] | None = None
    """Write `none` for a float build. That is the default only where the target has no integer kernels."""
    interface: InterfaceSpec = InterfaceSpec()
    partitioner: PartitionerSpec = PartitionerSpec()
    goal: Annotated[Goal, Lower] | None = None
    """qpipe searches equivalent programs for the one that needs the least of this, within `checks.budget`."""
    fixes: FixesSpec = FixesSpec()
    checks: dict[str, CheckSpec | None] = {}
    """Each entry sets a check to `off`, `warning` or `error`, or gives a map of its `severity` and its options."""
    verify: VerifySpec = VerifySpec()
    outputs: Annotated[list[Annotated[Output, Lower]], Listed] = []
    """These files are written beside the .pte and report.json."""
    firmware: FirmwareSpec = FirmwareSpec()

    @property
    def _capabilities(self) -> targets.Target:
        return (targets.find(self.target.tosa) if self.target.tosa else None) or self.target.kind

    @property
    def quantization(self) -> QuantizerSpec | None:
        """Gives the quantizer's settings, or None for a float build."""
        if self.quantizer is None:
            return QuantizerSpec() if self._capabilities.schemes else None
        return None if self.quantizer == "none" else self.quantizer

    @property
    def schemes(self) -> set[str]:
        """Lists every scheme in use, `float` included."""
        if not (quantizer := self.quantization):
            return {"float"}
        return {quantizer.scheme, *(rule.scheme for rule in quantizer.overrides if rule.scheme)}

    @property
    def widens_by_need(self) -> bool:
        """Tells whether tensors get 16 bits if the checks need them. Without the fixes, the flow is ExecuTorch's."""
        is_open = self.quantization and "scheme" not in self.quantization.model_fields_set
        return bool(is_open and self.fixes.auto and "a16w8" in self._capabilities.schemes)

    @property
    def recover(self) -> Recover:
        if not (quantizer := self.quantization):
            return "off"
        return quantizer.recover or ("auto" if self.fixes.auto and self.data.calibration else "off")

    @property
    def needs_calibration(self) -> bool:
        """Tells whether any part of the program depends on samples."""
        has_codes = self.io != "float" or set(self.ports.dtypes().values()) - {"float"}
        return bool(self.schemes - {"dynamic", "float"} or has_codes or self.recover != "off")

    @property
    def ports(self) -> InterfaceSpec:
        return joined({FORWARD: self.interface} | {name: method.interface for name, method in self.methods.items()})

    @property
    def datasets(self) -> dict[str, DataSection]:
        return {FORWARD: self.data} | {name: method.data for name, method in self.methods.items()}

    @property
    def has_c_api(self) -> bool:
        return self.target.is_standalone or "c-api" in self.outputs

    @property
    def has_validation(self) -> bool:
        return "validation" in self.outputs or bool(self.verify.port)

    @property
    def is_held_out(self) -> bool:
        """Tells whether every method is verified on other samples than it is calibrated on."""
        return bool(self.data.evaluation) and all(x.evaluation for x in self.datasets.values() if x.calibration)

    @property
    def io(self) -> str:
        """Gives the type of the inputs and outputs for which `interface` sets none."""
        return self.quantization.io if self.quantization else "float"

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        target, quantizer = self._capabilities, self.quantization
        if self.partitioner.keep_on_cpu and not target.delegates:
            hint = "to run an operator in float, use quantizer.overrides with scheme: float"
            raise Invalid(f"everything runs on the CPU on {target.name}", hint, ("partitioner", "keep_on_cpu"))
        self._suits_the_runtime()
        if quantizer:
            self._can_quantize(quantizer, target)
        elif not target.runs_float:
            raise Invalid(f"{target.name} runs integer programs only", "remove `quantizer: none`", ("quantizer",))
        self._can_have_interface(target)
        require_possible(self.model.inputs, ("model", "inputs"), target)
        self._can_call_methods(target)
        if self.goal == "cycles" and target.delegates and not target.npu:
            hint = "choose ram or flash, or remove the goal"
            raise Invalid(f"nothing estimates the cycles of a program for {target.name}", hint, ("goal",))
        return self

    def _suits_the_runtime(self) -> None:
        program = "{sources}" if self.target.is_standalone else "{pte}"
        if self.verify.command and not all(word in " ".join(self.verify.command) for word in (program, "{output")):
            hint = f'for example, [runner, -m, "{program}", -i, "{{input}}", -o, "{{output}}"]'
            raise Invalid(f"the command needs the placeholders {program} and {{output}}", hint, ("verify", "command"))
        for index, output in enumerate(self.outputs):
            if self.target.is_standalone and output in ("model-pte-header", "bundled", "etrecord"):
                hint = "remove it, or build with `runtime: executorch`"
                raise Invalid(f"{output} is for a .pte, and a standalone program is C", hint, ("outputs", index))
            if not self.target.is_standalone and output in ("validation", *get_args(Package)):
                raise Invalid(
                    f"{output} is for a standalone program", "set target.runtime to standalone", ("outputs", index)
                )
        if self.verify.port and not self.target.is_standalone:
            hint = "set target.runtime to standalone, or run the .pte on your board with verify.command"
            raise Invalid("only a standalone program has validation firmware", hint, ("verify", "port"))
        if self.firmware.weights == "separate" and not self.target.is_standalone:
            hint = "set target.runtime to standalone; a .pte is a file of its own already"
            raise Invalid("only a standalone program has separate weights", hint, ("firmware", "weights"))

    def _can_have_interface(self, target: targets.Target) -> None:
        possible = (*target.io, *self.target.family.converted_io)
        for place, dtype in self.ports.dtypes().items():
            key = (*key_of(*place, self.methods), "dtype")
            if dtype != "float" and not self.quantization:
                raise Invalid(f"a float build cannot have {dtype} {place[0]}", "remove the dtype, or quantize", key)
            if dtype not in possible:
                raise Invalid(f"{target.name} cannot have {dtype} {place[0]}", f"it takes {', '.join(possible)}", key)

    def _can_call_methods(self, target: targets.Target) -> None:
        fed = [port.partition(".")[0] for port in self.ports.feeds.values()]
        for name, method in self.methods.items():
            require_possible(method.inputs, ("methods", name, "inputs"), target)
            if not method.inputs and (method.data.calibration or method.data.evaluation):
                raise Invalid(f"{name} has data, and no inputs", "give their shapes under `inputs`", ("methods", name))
            if self.needs_calibration and len(method.inputs) > fed.count(name) and not method.data.calibration:
                hint = "add `data: {calibration: samples.npz}` to it, or have another method's output feed it"
                raise Invalid(f"quantizing {name} needs calibration data", hint, ("methods", name))

    def _can_quantize(self, quantizer: QuantizerSpec, target: targets.Target) -> None:
        if not target.schemes:
            raise Invalid(f"{target.name} has no integer kernels", "write `quantizer: none`", ("quantizer",))
        schemes = f"{target.name} takes {', '.join(target.schemes)}"
        if quantizer.scheme not in ("auto", *target.schemes):
            raise Invalid(f"{target.name} has no {quantizer.scheme} kernels", schemes, ("quantizer", "scheme"))
        for index, rule in enumerate(quantizer.overrides):
            if rule.scheme not in (None, "float", *target.schemes):
                key = ("quantizer", "overrides", index, "scheme")
                raise Invalid(f"{target.name} has no {rule.scheme} kernels", f"{schemes} and float", key)
        quantizer.require_weights_of(target)
        if quantizer.io not in target.io:
            hint = f"it takes {', '.join(target.io)}"
            raise Invalid(f"{target.name} cannot have {quantizer.io} inputs and outputs", hint, ("quantizer", "io"))
        # Only the worker can tell whether a file is quantized already.
        exported = self.model.source.file and self.model.source.file.suffix != ".py"
        if self.needs_calibration and not self.data.calibration and not exported:
            hint = "add `data: {calibration: samples.npz}`, or `{calibration: random}` for a first try"
            raise Invalid("quantizing needs calibration data", hint, ("data",))
