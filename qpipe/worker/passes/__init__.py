"""Holds the pass manager, and the passes that serve several families of targets."""

ORDER = (
    # float
    *("functionalize", "dft-layer", "dynamic-range", "fourier-transform", "detection-tail", "counter-range"),
    *("new-tensor", "large-mask", "masked-extreme", "same-padding", "computed-weight", "input-offset"),
    *("input-normalization", "recurrent-layer", "compound-operator", "indexed-write", "order-statistic", "grid-sample"),
    *("pool-values", "dilated-pooling", "sliding-window", "dynamic-weight"),
    *("embedding-table", "attention", "matrix-product", "split-projection", "equalization"),
    *("normalization", "compound-activation", "resize", "transposed-convolution"),
    *("volume-layer", "uneven-pooling", "reduction", "canonical-op", "pooling", "batch-pooling"),
    *("integer-mask", "integer-operand", "scalar-select"),
    *("tensor-select", "batch-norm", "shared-weight", "pool-range", "output-scales", "folded-gain", "pointwise-range"),
    # prepared and calibrated
    *("fixed-scale", "state-read", "fused-conversion", "small-values", "clamped-range"),
    *("range-margin", "logarithm-range", "steady-statistics", "input-grid", "small-factors", "state-range"),
    # converted, coded, edge and program
    *("tflite-table", "requantize-activation", "choice-on-codes", "integer-state", "state-copy", "dead-channels"),
    *("flatten-order", "pool-indices", "initial-state", "arena-packing"),
)
