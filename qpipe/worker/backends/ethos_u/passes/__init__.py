"""Holds the passes that make a graph cheaper on the NPU, and those that avoid Vela's faults."""

ORDER = (
    "wide-mean",
    *("wide-stride", "fold-padding", "input-layer", "transposing-convolution", "unsliced-input", "exchanged-axes"),
    *(
        "patch-stride",
        "folded-stride",
        "row-maximum",
        "key-layout",
        "elementwise-conversion",
        "equal-summands",
        "operand-order",
        "row-bands",
    ),
    # Sites are tried in the order of the graph, so this order only decides between two fixes at one operator.
    *("activation-offset", "chain-offset", "chained-tables", "constant-part", "depth-multiplier", "merged-transpose"),
    *("reduction-offset", "reduction-space", "rescale-offset", "second-activation", "sliced-input", "split-kernel"),
    *("split-rescale", "stale-shape", "summand-scales", "table-space", "transposed-weights", "unsigned-input"),
    *("widening-rescale", "equivalent-form", "block-dependency"),
)
