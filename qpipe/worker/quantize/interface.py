"""Programs that take and give integer codes.

The Q after each input and the DQ before each output go before lowering, while every backend still has them in one
form. ExecuTorch's own passes work afterwards, and only where the partitioner happened to leave those nodes out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.passes.quantize_io_pass import get_config_method_name
from executorch.exir.tensor import scalar_type_enum
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import Node

from qpipe.facts import Port
from qpipe.worker.ir import graphs, qdq


def _coded(port: Port, conversion: Node) -> Port:
    codes = qdq.encoding(conversion)
    update = {"scale": codes.scale, "zero_point": codes.zero_point, "dtype": graphs.dtype_name(codes.dtype)}
    return port.model_copy(update=update)


def apply(program: ExportedProgram, inputs: list[Port], outputs: list[Port]) -> tuple[list[Port], list[Port]]:
    """Whatever has no conversion beside it stays as it is, for `io-contract` to judge."""
    graph, signature, inputs, outputs = program.graph, program.graph_signature, list(inputs), list(outputs)
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    for index, name in enumerate(signature.user_inputs):
        node = placeholders[name]
        users = list(node.users)
        if users and all(qdq.is_quantize(user) and qdq.encoding(user) == qdq.encoding(users[0]) for user in users):
            inputs[index], node.meta["val"] = _coded(inputs[index], users[0]), graphs.value(users[0])
            node.meta.pop("tensor_meta", None)
            for user in users:
                user.replace_all_uses_with(node)
    results = graphs.outputs(program.graph_module)
    places = [at for at, spec in enumerate(signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT]
    for index, place in enumerate(places):
        if qdq.is_dequantize(results[place]) and qdq.has_encoding(results[place]):
            outputs[index], results[place] = _coded(outputs[index], results[place]), graphs.source(results[place])
            signature.output_specs[place].arg = TensorArgument(results[place].name)
    graph.output_node().args = (tuple(results),)
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    return inputs, outputs


def constant_methods(inputs: list[Port], outputs: list[Port]) -> dict[str, Any] | None:
    """The methods through which a runner asks for scales, under the names that ExecuTorch gives them."""
    methods = {}
    for side, ports in (("input", inputs), ("output", outputs)):
        for index, port in enumerate(ports):
            if port.scale is not None:
                dtype, (lowest, highest) = getattr(torch, port.dtype), port.limits
                values = port.scale, port.zero_point, lowest, highest, scalar_type_enum(dtype)
                for key, value in zip(("scale", "zp", "quant_min", "quant_max", "dtype"), values, strict=True):
                    methods[get_config_method_name(None, side, index, key)] = value
    return methods or None


def encode(sample: Sequence[Tensor], ports: Sequence[Port]) -> list[Tensor]:
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    return [
        quantize(x, port.scale, port.zero_point, *port.limits, getattr(torch, port.dtype))
        if port.scale is not None and x.is_floating_point()
        else x
        for x, port in zip(sample, ports, strict=True)
    ]


def decode(results: Sequence[Tensor], ports: Sequence[Port]) -> list[Tensor]:
    return [
        x if port.scale is None else (x.float() - (port.zero_point or 0)) * port.scale
        for x, port in zip(results, ports, strict=True)
    ]
