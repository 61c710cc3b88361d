# int8 throughout, inputs and outputs too.
quantizer: {scheme: a8w8, io: int8}
