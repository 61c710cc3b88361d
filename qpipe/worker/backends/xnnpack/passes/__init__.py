"""Holds the passes that only XNNPACK needs."""

ORDER = "embedding-rows", "quantized-pad"
