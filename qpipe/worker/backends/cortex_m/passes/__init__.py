"""Holds the passes that fit a graph to CMSIS-NN's kernels."""

ORDER = (
    *("gated-activation", "channel-linear", "weight-zero-point", "wide-recurrence"),
    *("softmax-axis", "pool-padding", "channel-scales", "broadcast-operand", "clamp-bounds", "portable-form"),
    *("unsigned-codes", "integer-clamp", "lookup-table"),
    *("cancelled-transposes", "kernel-padding", "single-channel", "row-tiling", "few-pixels", "older-kernels"),
    *("long-axis", "transposed-padding", "depthwise-padding", "row-convolution", "matrix-transpose"),
    *("extremum-broadcast", "thin-padding", "long-softmax"),
    "older-signatures",
)
