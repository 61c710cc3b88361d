from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.targets import GENERATED_C
from qpipe.worker.backends.standalone.kernels import butterflies
from qpipe.worker.backends.standalone.passes._spectral import Prober
from qpipe.worker.ir import floats, graphs, qdq, spectra
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten


class Spectrogram(Fix):
    """Turns an FFT and the calls around it into one kernel, which works on a frame at a time.

    The kernel takes in the scaling of PCM, a pre-emphasis, the padding, the framing and the window, and then powers or
    magnitudes and a bank of filters. No tensor between those is stored. The calls are recognized by what they compute,
    however they are written.
    """

    name = "spectrogram"
    kind = "optimization"
    targets = (GENERATED_C,)
    satisfies = "budget"
    exact = False  # it rounds otherwise, which a logarithm shows in the quietest bins
    float_builds = True
    after = ("dynamic-range",)
    before = ("fourier-transform",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        for node in module.graph.find_nodes(op="call_function", target=spectra.rfft):
            if node in (constants := Constants(module)):
                continue
            if not butterflies.radices(size := graphs.shape(graphs.source(node))[-1]):
                yield Declined(node, f"{size} is odd, or has a prime factor above {butterflies.LARGEST_RADIX}")
                continue
            yield node
            frames = (prober := Prober(constants)).frames(graphs.source(node))
            length = graphs.shape(frames.signal)[-1]
            batch = graphs.value(frames.signal).numel() // length
            bands = prober.bands(node, batch, context.stays_float)
            build = Builder(bands.result, like=node)
            result = build(
                spectra.spectrogram,
                build.reshape(frames.signal, [batch, length]),
                build.constant(frames.window),
                *(frames.count, frames.hop, frames.start, frames.reflects, frames.emphasis),
                *(bands.power, float(bands.floor), None if bands.bank is None else build.constant(bands.bank)),
            )
            result = build(aten.permute.default, result, [0, 2, 1]) if bands.is_transposed else result
            build.replace(build.reshape(result, graphs.shape(bands.result)))
            floats.keep(build.made)


class SpectrogramOfCodes(Fix):
    """Lets that kernel read an int16 input as it is, where the model takes floats and `interface` asks for PCM."""

    name = "spectrogram-of-codes"
    kind = "optimization"
    point = "coded"
    targets = (GENERATED_C,)
    satisfies = "budget"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in module.graph.find_nodes(op="call_function", target=spectra.spectrogram):
            given, signal = graphs.arguments(node), graphs.source(node)
            source = graphs.source(signal) if graphs.is_call(signal, "reshape") else signal
            if (
                qdq.is_dequantize(source)
                and (codes := qdq.encoding(source)).dtype == torch.int16
                and not codes.zero_point
            ):
                yield node
                build, window = Builder(node), Constants(module)[given["window"]] * codes.scale
                graphs.set_arguments(
                    node,
                    signal=build.reshape(graphs.source(source), graphs.shape(signal)),
                    window=build.constant(window),
                )
