"""Makes a program take and give integer codes.

The Q after each input and the DQ before each output go before lowering, while every backend still has them as the same
operators. ExecuTorch's own passes work afterwards, and only where the partitioner happened to leave those nodes out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.passes.quantize_io_pass import get_config_method_name
from executorch.exir.tensor import scalar_type_enum
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import GraphModule, Node

from qpipe.facts import FORWARD, Port
from qpipe.facts.interface import Ports
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.ir import graphs, qdq, rewrite
from qpipe.worker.ir.qdq import Encoding

_CODES = ("int8", "uint8", "int16")


def convert(module: GraphModule, wanted: Ports, peaks: Sequence[float]) -> None:
    """Gives each input a first Q, and each output a last DQ, of the type that its port is to have.

    An output that feeds an input gets that input's. `peaks` has each input's greatest magnitude in calibration.
    """
    taken: dict[str | None, Encoding] = {}
    for node, port, peak in zip(graphs.inputs(module), wanted.inputs, peaks, strict=True):
        users = list(node.users)
        inner = qdq.encoding(users[0]) if users and all(map(qdq.has_encoding, users)) else None
        if port.dtype not in _CODES or not graphs.is_float(node) or not (inner or port.mean or port.dtype == "int16"):
            continue
        outer = taken[port.label] = _of_pixels(port) if port.mean else _recoded(inner, port) if inner else _of_pcm(peak)
        if outer != inner and users:
            converted = qdq.round_trip(node, outer, min(users))
            for user in users:
                user.replace_input_with(node, converted)
    results = graphs.outputs(module)
    for index, (node, port) in enumerate(zip(results, wanted.outputs, strict=True)):
        if port.dtype in _CODES and qdq.is_dequantize(node) and qdq.has_encoding(node):
            outer = taken.get(port.feeds) or _recoded(qdq.encoding(node), port)
            if outer != qdq.encoding(node):
                results[index] = qdq.round_trip(node, outer, module.graph.output_node())
    graphs.set_outputs(module, results)
    rewrite.fill_values(module)
    module.recompile()


def _of_pixels(port: Port) -> Encoding:
    return Encoding(1.0, -128 if port.dtype == "int8" else 0, *port.limits, getattr(torch, port.dtype))


def _of_pcm(peak: float) -> Encoding:
    """Float layers get the codes that a converter gives: full scale is 1, or 32,768 if the samples are larger."""
    scale = 2.0**-15 if peak <= 1 else 1.0 if 256 <= peak <= 32768 else peak / 32767
    return Encoding(scale, 0, -32768, 32767, torch.int16)


def _recoded(inner: Encoding, port: Port) -> Encoding:
    """Gives the same range in the port's type. Between the two types of 8 bits nothing is lost."""
    dtype, (lowest, highest), (low, high) = getattr(torch, port.dtype), port.limits, inner.range
    if dtype == inner.dtype:
        return inner
    if dtype == torch.int16:
        return Encoding(max(-low, high) / highest, 0, lowest, highest, dtype)
    scale = (high - low) / 255 if inner.dtype == torch.int16 else inner.scale
    start = round(-low / scale) if inner.dtype == torch.int16 else inner.zero_point - torch.iinfo(inner.dtype).min
    return Encoding(scale, lowest + start, lowest, highest, dtype)


def _coded(port: Port, conversion: Node) -> Port:
    codes = qdq.encoding(conversion)
    update = {"scale": codes.scale, "zero_point": codes.zero_point, "dtype": graphs.dtype_name(codes.dtype)}
    return port.model_copy(update=update)


def expose_codes(program: ExportedProgram, wanted: Ports, model: Ports) -> Ports:
    signature = program.graph_signature
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    places = [at for at, spec in enumerate(signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT]
    ports = _expose(program.graph_module, [placeholders[name] for name in signature.user_inputs], places, wanted, model)
    for place in places:
        signature.output_specs[place].arg = TensorArgument(graphs.outputs(program.graph_module)[place].name)
    return ports


def expose_codes_of(module: GraphModule, wanted: Ports, model: Ports) -> Ports:
    return _expose(module, graphs.inputs(module), range(len(wanted.outputs)), wanted, model)


def _expose(module: GraphModule, given: list[Node], places: Sequence[int], wanted: Ports, model: Ports) -> Ports:
    """Whatever has no conversion beside it keeps the model's type, for `io-contract` to judge."""
    inputs, outputs = (
        [port.model_copy(update={"dtype": own.dtype}) for port, own in zip(*sides, strict=True)]
        for sides in zip(wanted, model, strict=True)
    )
    for index, node in enumerate(given):
        users = list(node.users)
        if wanted.inputs[index].dtype not in _CODES:
            continue
        if users and all(qdq.is_quantize(user) and qdq.encoding(user) == qdq.encoding(users[0]) for user in users):
            inputs[index], node.meta["val"] = _coded(inputs[index], users[0]), graphs.value(users[0])
            node.meta.pop("tensor_meta", None)
            for user in users:
                user.replace_all_uses_with(node)
    results = graphs.outputs(module)
    for index, place in enumerate(places):
        is_converted = qdq.is_dequantize(results[place]) and qdq.has_encoding(results[place])
        if is_converted and wanted.outputs[index].dtype in _CODES:
            outputs[index], results[place] = _coded(outputs[index], results[place]), graphs.source(results[place])
    module.graph.output_node().args = (tuple(results),)
    module.graph.eliminate_dead_code()
    module.recompile()
    return Ports(inputs, outputs)


def constant_methods(signature: ProgramSignature) -> dict[str, Any] | None:
    """Makes the methods through which a runner asks for scales, under the names that ExecuTorch gives them."""
    methods = {}
    for method in signature.methods:
        own, prefix = signature.only(method), None if method == FORWARD else method
        for side, ports in (("input", own.inputs), ("output", own.outputs)):
            for index, port in enumerate(ports):
                if port.scale is not None:
                    dtype, (lowest, highest) = getattr(torch, port.dtype), port.limits
                    values = port.scale, port.zero_point, lowest, highest, scalar_type_enum(dtype)
                    for key, value in zip(("scale", "zp", "quant_min", "quant_max", "dtype"), values, strict=True):
                        methods[get_config_method_name(prefix, side, index, key)] = value
    return methods or None
