"""Turns the spec's `model:` into a module and inputs to call it with."""

import functools
import importlib
import inspect
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from qpipe import limits
from qpipe.errors import Key, ToolError, UsageError, suggest
from qpipe.facts import Axis
from qpipe.spec.inputs import InputSpec
from qpipe.spec.sections import ModelSpec, Preprocess
from qpipe.worker.frontend import files, weights
from qpipe.worker.frontend.imported.codes import encoding
from qpipe.worker.ir import graphs, origins, sizes
from qpipe.worker.process import usercode

_SOURCE = ("model", "source")


@dataclass
class Model:
    module: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    gave_examples: bool = False
    preprocess: Preprocess | None = None
    varying: list[list[Axis]] = field(default_factory=list)
    """The list has an entry for each input, or is empty."""
    imported: files.ImportedFile | None = None


class _Method(nn.Module):
    """Shares another module's layers, parameters and buffers, and runs one of its methods as `forward`."""

    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):  # which export swaps
            vars(self)[table] = vars(owner)[table]
        described = function.forward if isinstance(function, nn.Module) else function
        vars(self)["forward"] = functools.wraps(described)(lambda *args, **kwargs: function(*args, **kwargs))


def load(spec: ModelSpec) -> Model:
    source = spec.source
    if spec.is_imported:
        return _imported(spec)
    if source.file and source.file.suffix == ".pt2":
        model = _exported(source.file, bool(spec.inputs))
    elif source.module in _ZOOS:
        model = _ZOOS[source.module](_extra(source.module), spec)
    else:
        model = _from_code(spec)
    if spec.weights:
        weights.load(model.module, spec.weights)
    _rename_dotted_layers(model.module)
    if spec.inputs:
        _declare_inputs(model, spec.inputs, "forward", ("model", "inputs"))
    if not (model.args or model.kwargs):
        hint = "add `inputs: [{shape: [1, 3, 96, 96]}]` under model, or return (module, example_inputs)"
        raise UsageError("the shapes of the model's inputs are not known", hint=hint, key=_SOURCE)
    with suppress(NotImplementedError):  # from what `torch.export` made, whose mode is part of its graph
        model.module.eval()
    if isinstance(model.module, torch.fx.GraphModule):
        _require_evaluation_mode(model.module)
    # Gradients break the serialization of mutable buffers, and channels-last weights would reorder activations.
    for tensor in (*model.module.parameters(), *model.module.buffers()):
        tensor.requires_grad = False
        if not is_lazy(tensor):
            tensor.data = tensor.data.contiguous()
    model.module.float()
    return model


def method(model: Model, name: str, inputs: list[InputSpec]) -> Model:
    function, key = getattr(model.module, name, None), ("methods", name)
    if not callable(function):
        own = [x for x in dir(model.module) if not hasattr(nn.Module, x) and callable(getattr(model.module, x, None))]
        is_graph = isinstance(model.module, torch.fx.GraphModule)
        hint = "an exported program has only forward; give qpipe the module" if is_graph else suggest(name, own)
        raise UsageError(f'the model has no method "{name}"', hint=hint, key=key)
    _declare_inputs(other := Model(view(model.module, function)), inputs, name, (*key, "inputs"))
    return other


def view(module: nn.Module, function: Callable[..., Any]) -> nn.Module:
    """It is no copy of the model, whose hooks and `__call__` belong to `forward` alone."""
    made: nn.Module = type(type(module).__name__, (_Method,), {})(module, function)
    return made


def _rename_dotted_layers(module: nn.Module) -> None:
    """Renames layers such as "stage.1", which export takes for a path. The model still finds them by the old name."""
    for owner in module.modules():
        layers = vars(owner)["_modules"]
        if dotted := {name: layer for name, layer in layers.items() if "." in name}:
            vars(owner).update(dotted)
            vars(owner)["_modules"] = {name.replace(".", "/"): x for name, x in layers.items()}


def _require_evaluation_mode(module: torch.fx.GraphModule) -> None:
    """Refuses a graph that was traced in training mode, which `eval()` cannot undo."""
    for node in graphs.calls(module):
        if "dropout" not in (name := origins.op_name(node)) and "batch_norm" not in name:
            continue
        given = graphs.arguments(node) if graphs.schema(node) else node.kwargs
        # A norm with no running statistics is in that mode for good.
        if given.get("training", given.get("train")) and given.get("p", given.get("running_mean", True)):
            hint = "call .eval() on the model before you trace or export it"
            raise UsageError(f"the model was traced in training mode, which its {name} keeps", hint=hint, key=_SOURCE)


def _from_code(spec: ModelSpec) -> Model:
    found = usercode.load(spec.source, _SOURCE)
    if not spec.source.name:
        if not hasattr(found, "ModelUnderTest"):
            names = [
                name for name, value in vars(found).items() if getattr(value, "__module__", None) == found.__name__
            ]
            hint = f"write {spec.source}:NAME; {suggest('', names)}"
            raise UsageError(f"{spec.source} names nothing, and defines no ModelUnderTest", hint=hint, key=_SOURCE)
        found = found.ModelUnderTest, getattr(found, "ModelInputs", ())
    elif callable(found) and not isinstance(found, nn.Module):
        try:
            inspect.signature(found).bind(**spec.args)
        except TypeError as error:
            raise UsageError(f"model.args do not fit {spec.source}: {error}", key=("model", "args")) from None
        found = found(**spec.args)
    elif spec.args:
        raise UsageError(f"{spec.source} is made already, so it takes no args", key=("model", "args"))
    module, *examples = found if isinstance(found, tuple | list) and found else (found,)
    if not isinstance(module, nn.Module):
        hint = "give a torch.nn.Module, or (module, example_inputs)"
        raise UsageError(f"{spec.source} gives {type(module).__name__}", hint=hint, key=_SOURCE)
    model = Model(getattr(module, "_orig_mod", module))
    for example in examples:
        if isinstance(example, dict):
            model.kwargs |= example
        else:
            model.args += tuple(example) if isinstance(example, tuple | list) else (example,)
    model.gave_examples = bool(model.args or model.kwargs)
    return model


def _exported(file: Path, shapes_declared: bool) -> Model:
    try:
        with file.open("rb") as stream:
            program = torch.export.load(stream)
    except Exception as error:
        hint = f"save it with torch.export.save, from torch {torch.__version__.partition('+')[0]}"
        raise UsageError(
            f"{file.name} is not a readable exported program: {error}"[:300], hint=hint, key=_SOURCE
        ) from None
    module = graphs.unlift(program)
    inputs = [graphs.value(node) for node in module.graph.find_nodes(op="placeholder")]
    if shapes_declared:
        return Model(module)
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    symbols = dict.fromkeys(str(size) for x in tensors for size in x.shape if isinstance(size, torch.SymInt))
    if not all(map(str.isidentifier, symbols)) or not all(sizes.bounds(size)[1] for x in tensors for size in x.shape):
        hint = "give fixed ones under model.inputs, or bounds there, as in {name: tokens, min: 1, max: 128}"
        raise UsageError(
            f"{file.name} has dynamic shapes with no greatest size, or that depend on each other",
            hint=hint,
            key=_SOURCE,
        )
    least = {str(symbol): max(int(bounds.lower), 1) for symbol, bounds in program.range_constraints.items()}
    known = {symbol: {"name": f"size_{at}", "min": least.get(symbol, 1)} for at, symbol in enumerate(symbols)}
    varying = [[axis.model_copy(update=known[axis.name]) for axis in sizes.axes(x)] for x in tensors]
    limits.require_tensors(map(sizes.greatest, tensors), f"the inputs of {file.name}", _SOURCE)
    examples = tuple(_example(sizes.greatest(x), x.dtype) if isinstance(x, Tensor) else x for x in inputs)
    return Model(module, examples, varying=varying)


def _imported(spec: ModelSpec) -> Model:
    module = (imported := files.load(spec)).traced.module
    inputs = map(graphs.value, module.graph.find_nodes(op="placeholder"))
    examples = (
        torch.empty(x.shape).uniform_(*encoding(codes).range) if codes else _example(list(x.shape), x.dtype)
        for x, codes in zip(inputs, imported.traced.ports.inputs.values(), strict=True)
    )
    return Model(module, tuple(examples), imported=imported)


def _extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ToolError(
            f"{name} is not installed", hint=f"install qpipe with its `{name}` extra", key=_SOURCE
        ) from None


def _from_zoo(make: Any, spec: ModelSpec, defaults: dict[str, Any]) -> nn.Module:
    try:
        module: nn.Module = make(spec.source.name, **defaults | spec.args)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        hint = "check its name and the network; without a download, name a file under model.weights"
        raise UsageError(f"cannot load {spec.source}: {cause}", hint=hint, key=_SOURCE) from None
    return module


def _picture_model(
    module: nn.Module, spec: ModelSpec, shape: list[int], crop_share: float, fit: str, **settings: Any
) -> Model:
    shape = spec.inputs[0].greatest if spec.inputs else shape
    limits.require_tensors([shape], f"the inputs of {spec.source}", _SOURCE)
    height, width = (int(side / crop_share + 1e-6) for side in shape[-2:])
    settings |= {"resize": height} if height == width and fit == "cover" else {"resize": (height, width), "fit": fit}
    if shape[1] != len(settings["mean"]):  # a grey picture is each colour at once
        settings |= {key: [statistics.mean(settings[key])] for key in ("mean", "std")}
    return Model(module, (_example(shape, torch.float32),), preprocess=Preprocess(**settings))


def _timm(timm: Any, spec: ModelSpec) -> Model:
    module = _from_zoo(timm.create_model, spec, {"pretrained": not spec.weights})
    # The model's configuration describes its pretrained weights, whatever it was made with.
    config = timm.data.resolve_model_data_config(module)
    channels, *size = config["input_size"]
    shape = [1, spec.args.get("in_chans", channels), *graphs.per_axis(spec.args.get("img_size", size), 2)]
    settings = {key: config[key] for key in ("mean", "std", "interpolation")}
    fit = {"squash": "stretch", "border": "contain"}.get(config["crop_mode"], "cover")
    return _picture_model(module, spec, shape, config["crop_pct"], fit, **settings)


def _torchvision(torchvision: Any, spec: ModelSpec) -> Model:
    module = _from_zoo(torchvision.models.get_model, spec, {"weights": None if spec.weights else "DEFAULT"})
    own = torchvision.models.get_model_weights(spec.source.name)[spec.args.get("weights") or "DEFAULT"].transforms()
    if not hasattr(own, "crop_size"):
        return Model(module)
    side, settings = own.crop_size[0], {"mean": own.mean, "std": own.std, "interpolation": own.interpolation.value}
    return _picture_model(module, spec, [1, 3, side, side], side / own.resize_size[0], "cover", **settings)


_ZOOS = {"timm": _timm, "torchvision": _torchvision}


def _example(shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape) if dtype.is_floating_point else torch.zeros(shape, dtype=dtype)


def _declare_inputs(model: Model, inputs: list[InputSpec], name: str, key: Key) -> None:
    """Gives the model example inputs. They go by position, unless their names put them at other parameters."""
    signature = inspect.signature(model.module.forward)
    examples = [_example(declared.greatest, getattr(torch, declared.dtype)) for declared in inputs]
    names = [declared.name or "" for declared in inputs]
    positional = [x for x, parameter in signature.parameters.items() if parameter.kind != parameter.KEYWORD_ONLY]
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    by_name = [x in signature.parameters or (bool(x) and takes_any and not positional[:-1]) for x in names]
    first = next((at for at, x in enumerate(names) if by_name[at] and positional[at : at + 1] != [x]), len(names))
    model.args, model.kwargs = tuple(examples[:first]), dict(zip(names[first:], examples[first:], strict=True))
    model.gave_examples = False
    model.varying = [[Axis(axis=axis, **dict(size)) for axis, size in x.varying.items()] for x in inputs]
    try:
        signature.bind(*model.args, **model.kwargs)
    except TypeError as error:
        raise UsageError(f"{'.'.join(map(str, key))} do not fit {name}{signature}: {error}", key=key) from None
