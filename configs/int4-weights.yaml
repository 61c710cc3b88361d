# 4-bit weights, which Vela compresses well.
quantizer: {scheme: a8w4}
