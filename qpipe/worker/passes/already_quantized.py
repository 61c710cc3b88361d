"""Runs the lowerings of the float graph on a model that came quantized, wherever they change no code."""

import dataclasses

from torch.fx import GraphModule, Node

from qpipe.facts import Origin
from qpipe.worker.ir import eager, origins, rewrite
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.quantize import annotation, completion

_FOR_THE_QUANTIZER = ("computed-weight", "pointwise-range")
"""They only prepare for choices that have been made."""


def lowered(module: GraphModule, passes: PassManager) -> GraphModule:
    """Lowers a copy. Whether a rewrite is exact shows only once all have run, so a rerun leaves out any that is not."""
    lowerings = [
        x for x in passes.passes if x.fix.kind == "lowering" and not x.source and x.name not in _FOR_THE_QUANTIZER
    ]
    left_alone: set[Origin | None] = set()
    rewrite.fill_values(module)
    annotation.annotate(module, passes.context.annotated, passes.context.target.features)

    def stays(node: Node) -> bool:
        return origins.of(node) in left_alone or passes.context.stays_float(node)

    while True:
        attempt = eager.fork(module)
        old, manager = (
            set(attempt.graph.nodes),
            PassManager(lowerings, dataclasses.replace(passes.context, stays_float=stays)),
        )
        manager.run("float", attempt)
        inexact = set(map(origins.of, completion.complete(attempt, old)))
        if inexact <= left_alone:
            break
        left_alone |= inexact
    why = {"why": "the model is quantized already, and the rewrite would not be exact"}
    passes.repairs += manager.repairs
    passes.declines += [x.model_copy(update=why) if x.origin in left_alone else x for x in manager.declines]
    return attempt
