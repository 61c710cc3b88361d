"""Ends a model at the modules that `model.until` names."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from qpipe.errors import UsageError, suggest
from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.worker.frontend import loader
from qpipe.worker.frontend.loader import Model
from qpipe.worker.ir import eager, graphs, names, origins
from qpipe.worker.toolchain import private


class _Reached(BaseException):
    """Leaves `forward` from inside, past any handler of the model's."""


def ended(model: Model, until: Sequence[str]) -> Model:
    """Gives a model whose outputs are those of the modules, by name. One that is called several times gives a list."""
    if not until or model.imported:
        return model
    module = model.module
    if isinstance(module, GraphModule) and all(node.op != "call_module" for node in module.graph.nodes):
        return dataclasses.replace(model, module=_cut(module, until))
    calls = _calls(model, until)

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> dict[str, Any]:
        results: dict[str, list[Any]] = {name: [] for name in until}

        def note(name: str, result: Any) -> None:
            is_last = sum(map(len, results.values())) + 1 == calls.total()
            # The rest of the model may write to it.
            results[name].append(result if is_last else pytree.tree_map_only(Tensor, torch.clone, result))
            if is_last:
                raise _Reached

        with _watching(module, until, note), private.unwinding_modules(), suppress(_Reached):
            module(*args, **kwargs)
        return {name: own[0] if len(own) == 1 else own for name, own in results.items()}

    return dataclasses.replace(model, module=loader.view(module, forward))


def suggestion(node: Node) -> list[str]:
    """Names the largest modules that end before a call, and hold the last layers that lead to it."""

    def is_layer(x: Node) -> bool:
        return graphs.is_call(x, *MATRIX_PRODUCTS) and bool(_path(x))

    steps = graphs.reachable(node, lambda x: [] if is_layer(x) else x.all_input_nodes)
    own, found = _path(node), dict[str, None]()
    for path in map(_path, sorted(filter(is_layer, steps))):
        depth = next((at for at in range(1, len(path) + 1) if path[:at] != own[:at]), len(path))
        while depth < len(path) and path[depth].isdigit():  # a list of modules is not called itself
            depth += 1
        found[".".join(path[:depth])] = None
    return list(found)


def _path(node: Node) -> list[str]:
    return origin.module.split(".") if (origin := origins.of(node)) and origin.module else []


@contextmanager
def _watching(module: nn.Module, until: Sequence[str], note: Callable[[str, Any], None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name in dict.fromkeys(until):
            hooks.enter_context(
                module.get_submodule(name).register_forward_hook(lambda _, __, x, name=name: note(name, x))
            )
        yield


def _calls(model: Model, until: Sequence[str]) -> Counter[str]:
    """Runs the whole model once, to see how often it calls each module."""
    known = [name for name, _ in model.module.named_modules(remove_duplicate=False) if name]
    _require(until, known, "the model has no module")
    calls, restore = Counter[str](), eager.remembered(model.module)
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (model.args, model.kwargs))
    with _watching(model.module, known, lambda name, _: calls.update([name])), torch.no_grad():
        model.module(*args, **kwargs)
    restore()
    for at, name in enumerate(until):
        if not calls[name]:
            inside = [x for x in calls if x.startswith(f"{name}.") and "." not in x[len(name) + 1 :]]
            hint = f"name the modules in it: {', '.join(inside)}" if inside else "name a module that `forward` calls"
            raise UsageError(f'the model never calls "{name}"', hint=hint, key=("model", "until", at))
    return Counter({name: calls[name] for name in until})


def _require(until: Sequence[str], known: Sequence[str], lack: str) -> None:
    for at, name in enumerate(until):
        if name not in known:
            raise UsageError(f'{lack} "{name}"', hint=suggest(name, known), key=("model", "until", at))


def _cut(module: GraphModule, until: Sequence[str]) -> GraphModule:
    """An exported graph has no modules to call, but each of its nodes knows those that it came from."""
    inside: dict[str, list[Node]] = {}
    for node in graphs.calls(module):
        paths = (names.decoded(path) for path, _ in node.meta.get("nn_module_stack", {}).values())
        for name in dict.fromkeys(filter(None, (*paths, node.name))):
            inside.setdefault(name, []).append(node)
    _require(until, list(inside), "the model has no module or tensor")
    results = {name: [x for x in inside[name] if not set(graphs.users(x)) <= {*inside[name]}] for name in until}
    module.graph.output_node().args = ({name: own[0] if len(own) == 1 else own for name, own in results.items()},)
    last = max(x for own in results.values() for x in own)
    for node in reversed([x for x in module.graph.nodes if x > last and x.op != "output"]):
        if not (node.users or graphs.writes_state(node)):
            module.graph.erase_node(node)
    module.recompile()
    return module
