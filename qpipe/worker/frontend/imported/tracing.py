"""Builds a PyTorch graph from a file's operators, one at a time. Whatever depends on no input is computed at once."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from qpipe import limits
from qpipe.errors import QpipeError, UsageError, listing, suggest
from qpipe.facts.model import Codes, FilePorts
from qpipe.spec.inputs import InputSpec
from qpipe.worker.frontend.imported import codes, tidying
from qpipe.worker.frontend.imported.codes import Scales
from qpipe.worker.frontend.imported.operands import Function, known
from qpipe.worker.ir import decompositions, graphs, patterns, qdq
from qpipe.worker.ir.decompositions import Refused
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.process import failure
from qpipe.worker.toolchain import private

SOURCE, _INPUTS = ("model", "source"), ("model", "inputs")
_TYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")
_FLOATS = ("float16", "float64")


@dataclass(frozen=True)
class Missing:
    """Stands for a tensor that cannot be computed, so that one message can list all that a file lacks."""

    reasons: tuple[str, ...]
    ends: tuple[str, ...]
    """The program could end at these tensors."""


Value = Node | Tensor | Missing


@dataclass(frozen=True)
class FileInput:
    name: str
    shape: Sequence[int | str] | None
    """A size that the file leaves open is a name."""
    dtype: str
    scales: Scales | None = None


@dataclass(frozen=True)
class Traced:
    module: GraphModule
    ports: FilePorts
    is_hybrid: bool = False
    """Its weights are codes, for which the file's runtime rounds each layer's input."""


def tensor_of(array: NDArray[Any]) -> Tensor | Missing:
    if array.dtype.name not in (*_TYPES, *_FLOATS):
        return Missing((f"tensors of {array.dtype.name}",), ())
    return torch.from_numpy(np.array(array, np.float32 if array.dtype.name in _FLOATS else None, order="C"))


class Tracer:
    def __init__(self, file: str) -> None:
        self.values: dict[str, Value] = {}
        self.scales: dict[str, Scales] = {}
        """The file has these tensors as codes, and `values` has what they stand for."""
        self.needs: list[str] = []
        """The program computes these tensors besides its outputs."""
        self._file, self._inputs, self._fixed = file, list[str](), dict[str, Tensor]()
        self._reals, self._constants = set[str](), dict[str, list[Scales]]()
        self._module = GraphModule({}, graph := Graph())
        self._end, self._mode, self._elements = graph.output(()), private.new_fake_mode(), 0

    def declare(self, inputs: Sequence[FileInput], declared: Sequence[InputSpec]) -> None:
        """Adds the inputs. The spec's entries go by name, or else by position."""
        names, given, sizes = [x.name for x in inputs], dict[str, InputSpec](), dict[str, int]()
        for at, entry in enumerate(declared):
            if (name := entry.name or "".join(names[at : at + 1])) not in names:
                message = (
                    f'{self._file} has no input "{name}"' if name else f"{self._file} has only {len(names)} inputs"
                )
                raise UsageError(message, hint=suggest(name, names), key=(*_INPUTS, at))
            own, given[name] = inputs[names.index(name)], entry
            if entry.value is None:
                sizes |= self._open_sizes(own, entry, at)
        for own in inputs:
            self._declare(own, given.get(own.name), sizes)

    def _open_sizes(self, own: FileInput, entry: InputSpec, at: int) -> dict[str, int]:
        shape = own.shape if own.shape is not None else entry.greatest
        pairs = list(zip(shape, entry.greatest, strict=False))
        fits = len(shape) == len(entry.shape) and all(isinstance(x, str) or x == size for x, size in pairs)
        if entry.varying or not fits or ("dtype" in entry.model_fields_set and entry.dtype != _held_as(own.dtype)):
            hint = "give a fixed number for each size that the file leaves open, and keep the rest"
            message = f'"{own.name}" is {own.dtype}[{listing(shape)}] in {self._file}'
            raise UsageError(message, hint=hint, key=(*_INPUTS, at))
        return {name: size for name, size in pairs if isinstance(name, str) and name.isidentifier()}

    def _declare(self, own: FileInput, entry: InputSpec | None, sizes: dict[str, int]) -> None:
        if (dtype := _held_as(own.dtype)) not in _TYPES:
            raise UsageError(f'the input "{own.name}" of {self._file} is {dtype}, which no target has', key=SOURCE)
        if entry and entry.value is not None:
            constant = _fixed_value(entry.value, dtype, own.name)
            shape = entry.greatest or [x for x in own.shape or () if isinstance(x, int)]
            fills = not constant.dim() and (entry.shape or len(shape) == len(own.shape or ()))
            self.values[own.name] = self._fixed[own.name] = constant.expand(shape).clone() if fills else constant
            return
        stored = own.shape or ()
        shape = entry.greatest if entry else [sizes.get(x, 1) if isinstance(x, str) else x for x in stored]
        if not entry and (own.shape is None or any(isinstance(x, str) and x not in sizes for x in stored)):
            message = f'{self._file} leaves the size of "{own.name}" open: [{listing(stored)}]'
            hint = f"give its sizes under model, as in inputs: [{{name: {own.name!r}, shape: {shape}}}]"
            raise UsageError(message, hint=hint, key=SOURCE)
        limits.require_tensors([shape], f"the inputs of {self._file}", SOURCE)
        with self._module.graph.inserting_before(self._end), self._mode:
            self.values[own.name] = node = self._module.graph.placeholder(f"input_{len(self._inputs)}")
            node.meta["val"] = torch.empty(shape, dtype=torch.float32 if own.scales else getattr(torch, dtype))
        self._inputs.append(own.name)
        if own.scales:
            self.apply("input", lambda x: x, [own.name], [own.name], [own.scales])

    def alias(self, name: str, other: str, *, is_real: bool) -> None:
        """Gives a tensor a second name, under which the file may have it as real values and not as codes."""
        self.values[name] = self.value(other)
        self.scales |= {name: self.scales[other]} if other in self.scales else {}
        self._reals |= {name} if is_real else set()

    def weights(self, label: str, *encodings: Scales) -> None:
        """Notes encodings that the constants may have in the operator which writes a tensor."""
        self._constants.setdefault(label, []).extend(encodings)

    def codes(self, name: str) -> Codes | None:
        """Tells how the file's runtime holds an activation."""
        return self.scales[name].codes if name in self.scales and name not in self._reals else None

    def state(self, initial: Tensor) -> Node:
        """Adds a buffer that operators may write to."""
        return Builder(self._end).constant(initial)

    def apply(
        self,
        kind: str,
        function: Function | None,
        inputs: Sequence[str],
        outputs: Sequence[str],
        encodings: Sequence[Scales | None] = (),
    ) -> None:
        """Adds an operator, or notes that there is no function for it. An empty name is an input that is left out.

        Its results are rounded to `encodings`.
        """
        operands = [self.value(name) if name else None for name in inputs]
        lacking = [x for x in operands if isinstance(x, Missing)]
        reasons = [reason for x in lacking for reason in x.reasons] + ([] if function else [kind])
        label = next(filter(None, outputs), kind)
        self.scales |= {name: own for name, own in zip(outputs, encodings, strict=False) if own}
        coded = (
            name for name, x in zip(inputs, operands, strict=True) if isinstance(x, Tensor) and name in self.scales
        )
        self.weights(label, *(self.scales[name] for name in coded))
        try:
            function = function and _rounding(function, encodings)
            results = [] if reasons or not function else self._results(function, operands, label, kind)
        except Refused as refusal:
            reasons = [f'{kind} (in "{label}", {refusal})']
        except QpipeError:
            raise
        except Exception as error:
            message = f'{kind} "{label}" in {self._file} does not fit its inputs: {failure.summary(error)}'
            raise UsageError(
                message, hint="check the sizes under model.inputs, or export the file again", key=SOURCE
            ) from None
        if not reasons and any(outputs[len(results) :]):
            reasons = [f'{kind} (in "{label}", its further outputs are not supported)']
        if reasons:
            ends = [
                *(y for x in lacking for y in x.ends),
                *(x for x, y in zip(inputs, operands, strict=True) if isinstance(y, Node)),
            ]
            results = [Missing(tuple(dict.fromkeys(reasons)), tuple(dict.fromkeys(ends)))] * len(outputs)
        self.values |= {name: result for name, result in zip(outputs, results, strict=False) if name}

    def refuse_condition(self, kind: str, condition: Node | Missing, outputs: Sequence[str]) -> None:
        """Notes a branch or a loop whose condition is not constant."""
        why = "its condition is computed at run time; if an input decides it, give that a `value` under model.inputs"
        own = Missing((f'{kind} (in "{outputs[0]}", {why})',), ())
        self.values |= dict.fromkeys(outputs, condition if isinstance(condition, Missing) else own)

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise damaged(self._file, f'it reads the tensor "{name}" before anything writes it')
        return self.values[name]

    def _results(self, function: Function, operands: Sequence[Any], label: str, kind: str) -> list[Value]:
        variables = list(dict.fromkeys(x for x in operands if isinstance(x, Node)))
        marked = [known(x) if isinstance(x, Tensor) else x for x in operands]

        def call(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(variables, tensors, strict=True))
            return list(function(*(given[x] if isinstance(x, Node) else x for x in marked)))

        # Nothing is allocated until the sizes are known, since a damaged file may ask for any.
        with self._mode:
            examples = [torch.empty(x.shape, dtype=x.dtype) for x in map(graphs.value, variables)]
            traced = make_fx(call, pre_dispatch=True)(*examples)
        for layer in graphs.calls(traced, *patterns.WEIGHTED):  # fake tensors do not mind
            if len({graphs.value(x).dtype for x in layer.all_input_nodes}) > 1:
                raise TypeError("its input, weights and bias have unlike types")
        made = (x for node in graphs.calls(traced) for x in pytree.tree_leaves(graphs.value(node)))
        self._elements += max((x.numel() for x in made if isinstance(x, Tensor)), default=0)
        limits.IMPORTED_ELEMENTS.require(self._elements, f'the tensors of {self._file} up to "{label}" have', SOURCE)
        ends = graphs.outputs(traced := decompositions.folded(traced))
        self._end.meta["nn_module_stack"] = {label: (label, kind)}
        results = Builder(self._end).inline(traced, variables) if variables else ends
        return [
            graphs.attribute(traced, x).data if x.op == "get_attr" else y for x, y in zip(ends, results, strict=True)
        ]

    def finish(self, outputs: Sequence[str], until: Sequence[str]) -> Traced:
        for at, name in enumerate(until):
            if name not in self.values:
                hint = suggest(name, self.values)
                raise UsageError(f'{self._file} has no tensor "{name}"', hint=hint, key=("model", "until", at))
        values = list(map(self.value, names := list(until or outputs)))
        self._require_whole(x for x in (*values, *map(self.value, self.needs)) if isinstance(x, Missing))
        self._end.meta.clear()
        build = Builder(self._end)
        ends = [build(torch.ops.aten.clone.default, build.constant(x)) if isinstance(x, Tensor) else x for x in values]
        self._end.args = (tuple(ends),)
        tidying.tidy(self._module)
        if any(map(qdq.is_conversion, self._module.graph.nodes)):
            self._restore_codes()
        ports = FilePorts(
            inputs={name: self.codes(name) for name in self._inputs},
            outputs=[(name, self.codes(name)) for name in names],
            steps=list(map(_step, graphs.outputs(self._module))),
            fixed={name: x.tolist() for name, x in self._fixed.items()},
        )
        return Traced(GraphModule(self._module, self._module.graph), ports)

    def _restore_codes(self) -> None:
        for node in graphs.calls(self._module):
            for label in () if qdq.is_conversion(node) else node.meta.get("nn_module_stack", ()):
                codes.restore(node, self._constants[label])
        self._module.graph.eliminate_dead_code()

    def _require_whole(self, missing: Iterable[Missing]) -> None:
        if not (missing := list(missing)):
            return
        reasons = dict.fromkeys(reason for x in missing for reason in x.reasons)
        ends = dict.fromkeys(name for x in missing for name in x.ends if name not in self._inputs)
        until = f"end the program before that, with model: {{until: {list(ends)}}}; or " if ends else ""
        message = f"{self._file} needs what qpipe does not have: {listing(reasons, 100)}"
        raise UsageError(message, hint=f"{until}replace that in the model, and export it again", key=SOURCE)


def _step(result: Node) -> float | None:
    """Finds the scale to which a result has been rounded. A transpose may have been moved behind that."""
    while graphs.is_call(result, "permute", "reshape"):
        result = graphs.source(result)
    return qdq.encoding(result).scale if qdq.has_encoding(result) else None


def _rounding(function: Function, encodings: Sequence[Scales | None]) -> Function:
    def call(*operands: Any) -> list[Tensor]:
        results = pytree.tree_leaves(function(*operands))
        for at, own in enumerate(encodings):
            if own and not own.codes:
                raise Refused(f"activations of {own.dtype} with {own.scales.size} scales are not supported")
            if own and own.codes:
                results[at] = codes.rounded(results[at], own.codes)
        return results

    return call


def damaged(file: str, why: object) -> UsageError:
    return UsageError(f"{file} is damaged or was cut short: {why}"[:400], hint="copy it again", key=SOURCE)


def _fixed_value(value: object, dtype: str, name: str) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        held = (given := torch.tensor(value)).to(getattr(torch, dtype))
        if held.is_floating_point() or (held.double() == given).all():
            return held
    raise UsageError(f'"{name}" is {dtype}, which cannot hold {value}', hint="give it another value", key=_INPUTS)


def _held_as(dtype: str) -> str:
    return "float32" if dtype in _FLOATS else dtype
