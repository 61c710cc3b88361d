# 16-bit activations, inputs and outputs, with int8 weights.
quantizer: {scheme: a16w8, io: int16}
