"""Quantizes and lowers a graph to CMSIS-NN's kernels.

The layout is always explicit: convolutions and pooling work on NHWC tensors between transposes, so a model and its
inputs stay NCHW. The quantizer and the pass manager have to agree on that, or a copy silently goes missing.
"""

from typing import Any

import torch
from executorch.backends.arm.quantizer.arm_quantizer_utils import PatternQuantizer
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.passes.explicit_layout_pass import ValidateCortexMExplicitLayoutPass
from executorch.backends.cortex_m.passes.initialize_scratch_buffers_pass import InitializeScratchBuffersPass
from executorch.backends.cortex_m.quantizer import quantization_configs
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.quantizer.quantizer_support import CORTEX_M_EXPLICIT_LAYOUT_QUANTIZER_SUPPORT_DICT
from executorch.backends.cortex_m.target_config import CortexM as Core
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from torch.overrides import TorchFunctionMode

from qpipe.worker.backends.arm_quantizers import Finder, known_to
from qpipe.worker.backends.base import Backend, Hooks, Plan, Programs


class CortexM(Backend):
    def annotated(self) -> frozenset[Any]:
        return known_to(CORTEX_M_EXPLICIT_LAYOUT_QUANTIZER_SUPPORT_DICT)

    def quantizer(self, plan: Plan) -> Any:
        quantizer = CortexMQuantizer(use_explicit_layout=True)
        # CortexMQuantizer has no setters, but it is a list of pattern quantizers of which the first to match wins.
        matcher = quantizer.quantizers[0].pattern_matcher
        for choice in {plan.default, *plan.others}:
            if choice and not choice.per_channel:
                config = quantization_configs.INT8_PER_TENSOR_CONFIG
                quantizer.quantizers.insert(0, PatternQuantizer(config, Finder(plan, choice), matcher))
        if None in plan.others:
            quantizer.quantizers.insert(0, PatternQuantizer(None, Finder(plan, None), matcher))
        return quantizer

    def lower(self, program: Programs, hooks: Hooks) -> EdgeProgramManager:
        # The validation refuses any float convolution or pooling, even one that the spec asks for. The checks
        # `layout` and `cpu-fallback` judge the result instead.
        passes = [
            kind
            for kind in CortexMPassManager.explicit_layout_pass_list
            if kind is not ValidateCortexMExplicitLayoutPass
        ]
        passes.insert(passes.index(InitializeScratchBuffersPass), hooks.edge_pass())
        # Only the instruction set affects the program, and the M55 has all three.
        target = CortexMTargetConfig(Core.M55, getattr(cmsis_nn.Backend, (self.profile.isa or "").upper()))
        with _MixedProducts():
            return to_edge_transform_and_lower(
                program,
                transform_passes=CortexMPassManager(passes=passes, target_config=target, use_explicit_layout=True),
                compile_config=cortex_m_edge_compile_config(),
                **hooks.options,
            )


class _MixedProducts(TorchFunctionMode):
    """While the passes trace, codes look like int32 after a linear layer and float after a table, and `bmm` minds."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.bmm.default and len({x.dtype for x in args}) > 1:
            args = [x.to(torch.int8) for x in args]
        return function(*args, **kwargs or {})
