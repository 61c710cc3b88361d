"""Chooses the few samples that an emulator has time for."""

import hashlib

import numpy as np

from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager


def representatives(samples: Series, count: int) -> Series:
    """Chooses samples by their contents, so that their order in a file decides nothing.

    A fault that only some inputs show is most often one of saturation, so the extremes of each input come first.
    """
    described = sorted((*_described(sample), row) for row, sample in enumerate(samples))
    extremes = np.argmax([figures for _, figures, _ in described], axis=0)
    ranks = dict.fromkeys([*extremes.T.ravel().tolist(), *range(min(count, len(described)))])
    return samples.select([described[rank][2] for rank in list(ranks)[:count]])


def _described(sample: eager.Sample) -> tuple[bytes, list[tuple[float, ...]]]:
    """Returns a sample's digest, and for each input how high, how low, how loud and how quiet it is."""
    arrays = [tensor.numpy().astype(np.float64) if tensor.numel() else np.zeros(1) for tensor in sample]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
    return digest, [(x.max(), -x.min(), loudness := abs(x).mean(), -loudness) for x in arrays]
