"""The order of the built-in passes, by point. Each name is a file under `worker/passes`, and a class in it."""

PLUGINS = "*"
"""Where a plugin's fix runs, unless its `after` names a later one. A user's own run first at their point."""

ORDER: dict[str, tuple[str, ...]] = {
    "float": (
        "functionalize",  # the others take a graph with no writes through views
        PLUGINS,
        "large-mask",  # while a mask is still a constant of its own
        "same-padding",
        "softmax-axis",
        "computed-weight",  # the two before it open attention up, which brings more constants
        "input-normalization",  # while the first layer is still one
        "token-scales",  # while a norm is still one
        # Each of these may leave operators for those after it.
        *("recurrent-layer", "embedding-table", "matrix-product", "normalization", "compound-activation", "resize"),
        *("transposed-convolution", "volume-layer", "uneven-pooling", "reduction"),
        "canonical-op",  # from here on, each operator has one spelling
        "pooling",
        *("batch-pooling", "pool-padding"),
        *("scalar-select", "tensor-select"),
        "batch-norm",  # once it is known which convolutions take their norms in
        "shared-weight",  # once each norm that is left will be folded
        *("pool-range", "channel-scales"),
        "wide-stride",  # also of the pools that `pooling` makes
        "broadcast-operand",
        "output-scales",  # once the last layers are those that will be quantized
        "pointwise-range",  # last, since it annotates nodes for the quantizer
    ),
    "prepared": (
        "fixed-scale",
        "state-read",
        PLUGINS,
        "small-values",  # once it is settled which tensors share an observer
        "clamped-range",
    ),
    "calibrated": (
        *("range-margin", "input-grid", "small-factors"),
        "state-range",  # once no other range will move
    ),
    "converted": (
        "requantize-activation",
        "negation-scale",
        "steep-table",
        "choice-on-codes",
        "embedding-rows",
        PLUGINS,
    ),
    "final": ("clamp-bounds", "portable-form", PLUGINS),
    "coded": ("integer-state", "state-copy", "dead-channels", "flatten-order", "unsigned-codes"),
    "edge": (
        *("initial-state", "integer-clamp", "lookup-table"),
        # Their calls are held to CMSIS-NN's limits too.
        *("cancelled-transposes", "kernel-padding", "single-channel", "row-tiling", "few-pixels"),
        "long-axis",  # before the others of CMSIS-NN's limits, which its pieces may break
        *("transposed-padding", "depthwise-padding", "row-convolution", "matrix-transpose", "extremum-broadcast"),
        *("thin-padding", "long-softmax"),
        PLUGINS,
        "tosa-table",  # last, since its tables look like another operator
    ),
    "partitioned": ("float-boundary", PLUGINS),
    "tosa": ("fold-padding", PLUGINS),
    "compiled": (
        "input-layer",
        "transposing-convolution",  # for the transposes that the last one has left
        *("unsliced-input", "exchanged-axes", "folded-stride", "operand-order"),
        "row-bands",  # last, since the others would each have many more operators to change
    ),
    # Sites are settled in the order of the graph. This order only decides between two fixes at one operator.
    "vela": (
        *("activation-offset", "chain-offset", "chained-tables", "depth-multiplier", "equivalent-form"),
        *("merged-transpose", "reduction-offset", "reduction-space", "rescale-offset", "second-activation"),
        *("sliced-input", "split-kernel", "split-rescale", "stale-shape", "summand-scales", "table-space"),
        *("transposed-weights", "unsigned-input", "widening-rescale"),
        "block-dependency",  # it edits the stream that the others lead to
    ),
    "program": ("arena-packing",),
}
