"""The smallest graphs that Vela miscompiles, under the fix for each kind. The first of a kind goes into the manual."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.zoo.random_tosa import vela_flags
from tests.zoo.tosa_layers import Layers

FAULTS = []


@dataclass(frozen=True)
class Fault:
    fix: str
    target: str
    flags: list
    dtype: str
    layers: Callable

    def __str__(self):
        return f"{self.layers.__name__}-{self.target}"

    @property
    def graph(self):
        made = self.layers(layers := Layers(dtype=self.dtype))
        return layers.graph(*(made if isinstance(made, tuple) else [made]))


def fault(fix, *npus, dtype="int8", memory_mode=None):
    def register(layers):
        for target in (f"ethos-{npu}" for npu in npus):
            FAULTS.append(Fault(fix, target, vela_flags(target, memory_mode), dtype, layers))

    return register


@fault("rescale-offset", "u55-128", "u65-256")
def upsampled_into_concat(f):
    return f.concat(3, f.input(1, 4, 4, 2), f.transposed_conv(f.input(1, 2, 2, 2), 2))


@fault("rescale-offset", "u55-128")
def maximum_into_pad(f):
    return f.pad(f.binary("MAXIMUM", f.input(1, 4, 4), f.input(1, 4, 4)), 0, 0, 1, 0, 0, 0)


@fault("rescale-offset", "u55-128")
def slice_into_minimum(f):
    return f.binary("MINIMUM", f.slice(f.input(1, 6, 4), (0, 2, 0), (1, 4, 4)), f.input(1, 4, 4))


@fault("rescale-offset", "u55-128", dtype="int16")
def rescaled_slice_into_maximum(f):
    return f.binary("MAXIMUM", f.rescale(f.slice(f.input(1, 6, 4), (0, 2, 0), (1, 4, 4)), 0.5), f.input(1, 4, 4))


@fault("constant-part", "u55-128")
def transposed_constant_into_concat(f):
    return f.concat(1, f.input(1, 5, 6, 2), f.transpose(f.constant(1, 2, 1, 6), 0, 2, 3, 1))


@fault("activation-offset", "u55-128", "u65-512")
def transposed_clamp_into_pad(f):
    return f.pad(f.relu(f.transpose(f.input(1, 4, 6), 0, 2, 1)), 0, 0, 0, 0, 2, 0)


@fault("activation-offset", "u55-128")
def transposed_table_into_concat(f):
    return f.concat(2, f.input(1, 6, 2), f.table(f.transpose(f.input(1, 4, 6), 0, 2, 1)))


@fault("reduction-offset", "u55-128")
def maximum_of_channels_into_concat(f):
    return f.concat(1, f.input(1, 1, 4, 4), f.reduce("MAX", f.input(1, 3, 4, 4), 1))


@fault("reduction-offset", "u85-256")
def maximum_of_batch_into_concat(f):
    return f.concat(1, f.input(1, 2, 3, 4), f.reduce("MAX", f.input(2, 2, 3, 4), 0))


@fault("reduction-offset", "u55-128", "u85-256")
def slice_into_reduction(f):
    return f.reduce("MAX", f.slice(f.input(1, 4, 4, 8), (0, 0, 0, 2), (1, 4, 4, 3)), 3)


@fault("reduction-space", "u55-128", "u85-256", dtype="int16")
def maximum_of_sums(f):
    return f.reduce("MAX", f.reduce("SUM", f.input(1, 2, 3, 16), 2), 3)


@fault("transposed-weights", "u85-256")
def narrow_convolution_into_concat(f):
    return f.concat(1, f.input(1, 2, 32, 32), f.relu(f.transpose(f.conv(f.input(1, 32, 32, 8), 2), 0, 3, 1, 2)))


@fault("sliced-input", "u55-128", "u85-256")
def sliced_batch_into_convolution(f):
    return f.conv(f.slice(f.input(2, 6, 4, 2), (0, 2, 0, 0), (2, 4, 4, 2)), 2, (3, 3), padding=(1, 1))


@fault("sliced-input", "u85-256")
def scaled_query(f):
    query = f.reshape(f.slice(f.input(3, 2, 2, 4, 16), (0, 0, 0, 0, 0), (1, 2, 2, 4, 16)), 2, 2, 4, 16)
    return f.binary("MUL", query, f.constant(1, 1, 1, 1))


@fault("depth-multiplier", "u55-128", "u85-256")
def depthwise_into_concat(f):
    return f.concat(1, f.input(1, 4, 4, 16), f.depthwise(f.input(1, 4, 4, 8), 2, (1, 1)))


@fault("table-space", "u55-32", "u55-64")
def transposed_table(f):
    return f.table(f.transpose(f.input(1, 4, 6), 0, 2, 1))


@fault("chained-tables", "u85-256", dtype="int16")
def tables_in_a_chain(f):
    return f.table(f.absolute(f.table(f.absolute(f.input(1, 4, 8)))))


@fault("chain-offset", "u85-256")
def distance_into_concat(f):
    return f.concat(2, f.input(1, 4, 16), f.absolute(f.binary("SUB", f.input(1, 4, 16), f.input(1, 4, 16))))


@fault("second-activation", "u85-256")
def tables_around_transpose(f):
    return f.table(f.transpose(f.table(f.input(1, 4, 6, 8)), 0, 1, 3, 2))


@fault("second-activation", "u85-128", dtype="int16")
def table_and_clamp_around_reversal(f):
    return f.relu(f.reverse(f.table(f.input(1, 4, 6, 8)), 1))


@fault("stale-shape", "u55-128")
def minimum_into_reshape(f):
    return f.relu(f.reshape(f.reduce("MIN", f.input(1, 4, 6, 2), 1), 1, 3, 4))


@fault("stale-shape", "u85-256")
def select_beside_reshape(f):
    row = f.reshape(column := f.input(4, 1), 1, 4)
    return f.select(f.binary("GREATER", column, row), column, row)


@fault("merged-transpose", "u55-128", "u85-256")
def transposed_output(f):
    first = f.transpose(f.input(1, 2, 3, 4), 0, 2, 1, 3)
    return first, f.transpose(first, 0, 1, 3, 2)


@fault("merged-transpose", "u55-128")
def output_before_transposes(f):
    output = f.reshape(f.relu(f.input(6, 4, 2)), 1, 6, 4, 2)
    return output, f.transpose(f.transpose(output, 0, 2, 1, 3), 0, 3, 1, 2)


@fault("widening-rescale", "u55-128", "u85-256")
def unsigned_output(f):
    product = f.rescale(f.binary("MUL", f.input(1, 4, 4), f.input(1, 4, 4)), 1, zero=0)
    return f.rescale(product, 1, zero=120, unsigned=(False, True))


@fault("widening-rescale", "u55-128", dtype="int16")
def resize_into_maximum(f):
    return f.binary("MAXIMUM", f.resize(f.input(1, 3, 2, 1), (6, 4)), f.input(1, 6, 4, 1))


@fault("unsigned-input", "u55-128", "u85-256")
def saturating_input(f):
    pixels = replace(f.input(1, 4, 4, 8), zero=100)
    return f.conv(f.rescale(pixels, 1, zero=0, unsigned=(True, False)), 8)


@fault("split-kernel", "u55-128", "u85-256")
def dilation_past_the_edge(f):
    return f.conv(f.input(1, 1, 8, 3), 2, (2, 2), stride=(3, 2), padding=(1, 0), dilation=(2, 3))


@fault("split-kernel", "u85-256", memory_mode="Shared_Sram")
def volume_split_by_channels(f):
    return f.conv(f.input(1, 3, 1, 4, 1), 100, (2, 1, 1), padding=(1, 0, 0))


@fault("split-rescale", "u55-128", "u85-256")
def rescale_between_concatenations(f):
    joined = f.rescale(f.concat(2, f.input(1, 2, 4), f.input(1, 2, 4)), 0.7)
    return f.concat(1, f.input(1, 2, 8), joined)


@fault("split-rescale", "u55-128")
def square_of_reshaped_minimum(f):
    x = f.reshape(f.binary("MINIMUM", f.input(4, 6), f.input(4, 6)), 2, 4, 3)
    return f.binary("MUL", x, x)


@fault("summand-scales", "u55-128", "u65-256", dtype="int16")
def sum_at_half_the_scale(f):
    return f.binary("ADD", f.input(1, 4, 4), f.input(1, 4, 4), ratio=0.5)


@fault("block-dependency", "u55-128", "u65-256")
def folded_rows(f):
    rows = f.conv(f.input(1, 32, 32, 4), 16)
    return f.binary("ADD", *(f.slice(rows, (0, top, 0, 0), (1, 16, 32, 16)) for top in (16, 0)))


@fault("block-dependency", "u55-32")
def gated_unit(f):
    both = f.conv(f.input(1, 1, 1, 64), 256)
    return f.binary("MUL", *(f.slice(both, (0, 0, 0, start), (1, 1, 1, 128)) for start in (128, 0)))
