"""Runs Vela's decoder of weights as the program of a `Child`. It imports nothing of qpipe, to start faster than a fork.

It calls the C function of mlw_decode.h. Python's would make an object of each weight, in four times as long.
"""

import ctypes
import os
import pickle
import sys

if __name__ == "__main__":
    codec, weights = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
    os.dup2(2, 1)  # the decoder prints its complaints
    with os.fdopen(0, "rb") as requests, os.fdopen(os.dup(0), "wb") as replies:
        while requests.peek():
            (encoded,) = pickle.load(requests)
            count = codec.mlw_decode(encoded, len(encoded), ctypes.byref(weights), False)
            pickle.dump((ctypes.string_at(weights, 2 * count), None), replies)
            replies.flush()
            codec.mlw_free_outbuf(weights)
