"""ExecuTorch's own flow for the digits recipe, with nothing of qpipe. Usage: upstream_flow.py RECIPE TARGET..."""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from safetensors.torch import load_file
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def quantized(recipe, quantizer):
    model = runpy.run_path(str(recipe / "model.py"))["Digits"]().eval().requires_grad_(False)
    model.load_state_dict(load_file(recipe / "weights.safetensors"))
    samples = torch.from_numpy(np.load(recipe / "calibration.npz")["image"]).split(1)
    prepared = prepare_pt2e(torch.export.export(model, (samples[0].clone(),)).module(check_guards=False), quantizer)
    for sample in samples:
        prepared(sample)
    return torch.export.export(convert_pt2e(prepared), (samples[0].clone(),))


def lowered(recipe, target):
    config = EdgeCompileConfig(_check_ir_validity=False)
    if target == "xnnpack":
        quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(
            xnnpack_quantizer.get_symmetric_quantization_config(True)
        )
        return to_edge_transform_and_lower(
            quantized(recipe, quantizer), partitioner=[XnnpackPartitioner()], compile_config=config
        )
    if target.startswith("cortex-m"):
        passes = CortexMPassManager(
            target_config=CortexMTargetConfig.from_target_string(target), use_explicit_layout=True
        )
        program = quantized(recipe, CortexMQuantizer(use_explicit_layout=True))
        return to_edge_transform_and_lower(
            program, transform_passes=passes, compile_config=cortex_m_edge_compile_config()
        )
    compile_spec = EthosUCompileSpec(target)
    program = quantized(recipe, EthosUQuantizer(compile_spec).set_global(get_symmetric_quantization_config()))
    edge = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(compile_spec)], compile_config=config)
    return edge.transform([ReplaceQuantNodesPass()])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for target in sys.argv[2:]:
        config = ExecutorchBackendConfig(extract_delegate_segments=target == "xnnpack")
        Path(f"{target}.pte").write_bytes(lowered(Path(sys.argv[1]), target).to_executorch(config).buffer)
