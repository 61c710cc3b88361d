from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.analysis import scoring
from qpipe.worker.ir import eager, floats, graphs
from qpipe.worker.ir.input_chain import InputChain
from qpipe.worker.ir.rewrite import Constants

_STEPS, _WIDE_STEPS = 255, 65534
_WORTHWHILE_DB = 10


class InputOffset(Fix):
    """Normalises a float input in float, where its offset or its unlike columns would be lost under one scale.

    A range holds zero, so in 8 bits a pressure around 1,013 moves in steps of 4, and a temperature beside it does too.
    If the model begins with `(x - mean) / std`, the CPU computes that, and only the result is quantized. It acts only
    where the target's widest integers would not do.
    """

    name = "input-offset"
    requires = ("integer-kernels",)
    satisfies = "quantization-error"
    before = ("input-normalization",)

    below_db: float = 25
    """It acts if rounding the input would leave the normalised one with less than this SQNR."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        constants = Constants(module)
        for node in filter(graphs.is_float, graphs.inputs(module)):
            chain = InputChain.after(node, constants)
            if not chain.computes or any(map(context.stays_float, chain.calls)):
                continue
            before, after = _rounded_db(module, chain, constants, context)
            if before < min(self.below_db, after - _WORTHWHILE_DB):
                yield Repaired(chain.end, "the input is normalised in float on the CPU, since one scale would lose it")
                floats.keep(chain.calls)


def _rounded_db(module: GraphModule, chain: InputChain, constants: Constants, context: Context) -> tuple[float, float]:
    """Estimates the SQNR of the chain's result if the input is rounded, and if that result is."""
    lowest, highest, powers = torch.zeros(2), torch.zeros(2), []
    for pair in eager.run(eager.computing_only(module, [chain.start, chain.end]), context.samples()):
        low, high = torch.tensor([x.aminmax() for x in pair]).T
        lowest, highest = lowest.minimum(low), highest.maximum(high)
        powers.append(float(pair[1].square().mean()))
    own, normalised = (highest - lowest).tolist()
    steps = _WIDE_STEPS if "tosa-delegate" in context.target.features else _STEPS
    gain, power = float(chain.affine_map(constants)[0].square().mean().sqrt()), sum(powers) / max(len(powers), 1)
    before, after = (scoring.decibels(power, step**2 / 12) for step in (gain * own / steps, normalised / _STEPS))
    return before, after
