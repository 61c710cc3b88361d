"""Encodes the names of layers and tensors so that torch can generate code from them, and load the graph that it saves.

A module's parts may have any name, such as a class's label in a `ModuleDict`. Torch writes those into Python source and
into comma-separated records as they are. So a graph holds them percent-encoded, and messages decode them again.
"""

import keyword
from urllib.parse import quote, unquote

from torch.export import ExportedProgram
from torch.fx import GraphModule

_TAKEN = {*keyword.kwlist, *dir(GraphModule), "meta"}


def encoded(path: str) -> str:
    """Names of letters, digits and underscores stay as they are, unless Python or a graph has its own use for them."""
    return ".".join(f"%{ord(x[0]):X}{x[1:]}" if x in _TAKEN else quote(x, safe="") for x in path.split("."))


def decoded(path: str) -> str:
    return unquote(path)


def encode_all(program: ExportedProgram) -> None:
    for tensors in (program.state_dict, program.constants):
        renamed = {encoded(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)
    for spec in (*program.graph_signature.input_specs, *program.graph_signature.output_specs):
        spec.target = spec.target and encoded(spec.target)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if stack := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {encoded(key): (encoded(x), kind) for key, (x, kind) in stack.items()}
