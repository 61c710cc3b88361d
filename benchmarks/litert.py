"""Hold the interpreter to LiteRT's reference kernels, on TFLite files through Vela. No part of that is TOSA.

Usage: python benchmarks/litert.py TINY

TINY has a folder for each model, with reference_int8.tflite and calibration.npz.
It needs the LiteRT that `make install` gives, 1.2: later ones round a fully connected layer once, and Vela twice.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert import interpreter as litert

from qpipe.targets.ethos_u import NPUS
from qpipe.worker.backends.ethos_u.interpreter import Interpreter
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob, BlobSlot

TARGETS = ("ethos-u55-128", "ethos-u65-512", "ethos-u85-256")
SAMPLES = 32


def through_vela(model, target):
    npu = NPUS[target.split("-")[1]]
    flags = f"--accelerator-config={target} --system-config={npu.system_config} --memory-mode={npu.memory_mode}".split()
    with tempfile.TemporaryDirectory() as out:
        vela = [sys.executable, "-m", "ethosu.vela", "--config=Arm/vela.ini", "--output-format=raw", *flags]
        subprocess.run([*vela, f"--output-dir={out}", model], check=True, capture_output=True)
        with np.load(next(Path(out).glob("*.npz"))) as archive:
            raw = {name: archive[name] for name in archive if "quantization" not in name}

    def slots(side):
        columns = (raw[f"{side}_{field}"].tolist() for field in ("shape", "elem_size", "offset", "region"))
        return [BlobSlot(tuple(shape), *rest) for shape, *rest in zip(*columns, strict=True)]

    streams = raw["cmd_data"].tobytes(), raw["weight_data"].tobytes()
    blob = Blob(*streams, int(raw["scratch_size"]), slots("input"), slots("output"))
    return Interpreter(blob, int(raw["scratch_fast_size"]))


def reference(model):
    """Calibration samples and as many random inputs, with LiteRT's outputs."""
    runner = litert.Interpreter(str(model), experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)
    runner.allocate_tensors()
    (given,), (result,) = runner.get_input_details(), runner.get_output_details()
    with np.load(model.with_name("calibration.npz")) as archive:
        samples = np.moveaxis(archive[archive.files[0]][:SAMPLES], 1, -1).reshape(-1, *given["shape"])
    scale, zero_point = given["quantization"]
    codes = np.clip(np.round(samples / scale) + zero_point, -128, 127)
    inputs = np.concatenate([codes, np.random.default_rng(0).integers(-128, 128, codes.shape)]).astype(np.int8)
    outputs = []
    for sample in inputs:
        runner.set_tensor(given["index"], sample)
        runner.invoke()
        outputs.append(runner.get_tensor(result["index"]).ravel())
    return inputs, np.stack(outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiny", type=Path)
    models = sorted(parser.parse_args().tiny.glob("*/reference_int8.tflite"))
    if not models:
        parser.error("the folder has no */reference_int8.tflite")
    print(f"| Model | Values | {' | '.join(TARGETS)} |\n" + "|---" * (2 + len(TARGETS)) + "|")
    worst = 0
    for model in models:
        inputs, expected = reference(model)
        cells = []
        for target in TARGETS:
            (outputs,) = through_vela(model, target).run([inputs])
            steps = abs(outputs.view(np.int8).astype(int) - expected)
            cells.append(f"{np.count_nonzero(steps):,} off, by up to {steps.max()}" if steps.any() else "exact")
            worst = max(worst, steps.max())
        print(f"| {model.parent.name} | {expected.size:,} | {' | '.join(cells)} |", flush=True)
    sys.exit(int(worst > 1))


if __name__ == "__main__":
    main()
