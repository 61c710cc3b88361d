"""A model may compute with complex numbers. Its graph has only real ones."""

from pathlib import Path

import pytest
import torch

from qpipe.errors import StageError
from qpipe.worker.ir import graphs
from tests.worker.exporting import exported

TOP = "from torch import fft, view_as_real as parts"
INIT = "self.register_buffer('taps', torch.randn(7, 7, dtype=torch.complex64))"
FORMS = [
    "parts(fft.rfft(x)), parts(fft.rfft(x, 16, norm='ortho')), parts(fft.rfft(x, 5, 0, 'forward'))",
    "parts(fft.fft(x)), parts(fft.fft(z)), parts(fft.ifft(z, 10)), fft.ifft(x, norm='forward').imag + 0",
    "fft.irfft(z), fft.irfft(z * 1j, 13), fft.irfft(z + 1j, 8, norm='ortho'), fft.irfft(z.T, dim=0)",
    "parts(fft.rfft2(x)), parts(fft.fftn(z, (4, -1), norm='ortho')), fft.irfft2(z), parts(fft.ifftn(z, dim=[0]))",
    "z.abs(), z.abs() ** 2, z.angle(), (z * z.conj()).real, z.imag, parts(z**2), parts((z / 1e4).exp())",
    "parts(z @ self.taps), parts(z / (z + 3)), parts(2 - z / 2), parts(-z.mean(0) + x[0, :7]), parts(z * x[:, :7])",
    "parts(torch.cat([z[:, 1:], x], 1)), parts(z.unbind(1)[2]), parts(torch.where(x[:, :7] > 0, z, 0))",
    "parts(torch.polar(x.abs(), x)), parts(torch.complex(x, x[:1])), torch.view_as_complex(x.view(6, 3, 2)).abs()",
    "parts(torch.einsum('ij,jk->k', z, self.taps)), parts(z.clone().mul_(z)), parts(x.to(torch.complex64))",
    "parts(torch.stft(x, 8, return_complex=True)), torch.stft(x[0], 8, 3, 6, center=False, return_complex=False)",
    "parts(torch.stft(x, 8, 2, 5, torch.hann_window(5), True, 'constant', True, False, True))",
    "parts(torch.stft(x, 8, 2, 4, torch.ones(4), False, return_complex=True, align_to_window=True))",
]


def graph_of(results, **keys):
    return exported(
        INIT, f"z = fft.rfft(x[:, :12])\nreturn {results}", TOP, model={"inputs": [{"shape": [3, 12]}]} | keys
    )


@pytest.mark.filterwarnings("ignore:.*(window|return_complex)")
@pytest.mark.parametrize("results", FORMS)
def test_the_graph_is_real_and_computes_the_same(results):
    facts, graph = graph_of(results)
    values = [x for x in map(graphs.value, graph.graph.nodes) if isinstance(x, torch.Tensor)]
    assert values and not any(x.is_complex() for x in values)
    assert min(facts.sqnr_db) > 100


def test_the_number_of_frames_may_vary():
    facts, _ = graph_of("z.abs()", inputs=[{"shape": [{"name": "frames", "min": 2, "max": 8}, 12]}])
    assert min(facts.sqnr_db) > 100 and facts.outputs[0].varies


def test_a_power_takes_no_root():
    assert not graphs.calls(graph_of("z.abs().square(), z.abs().pow(2.0)")[1], "sqrt")


def test_an_unsupported_operator_is_told_with_its_line():
    with pytest.raises(StageError, match="sqrt is not supported on complex") as raised:
        graph_of("z.sqrt().real")
    assert raised.value.location.file.endswith("net.py")
    assert "z.sqrt()" in Path("net.py").read_text().splitlines()[raised.value.location.line - 1]


def test_a_complex_output_is_refused():
    with pytest.raises(StageError, match="no complex inputs, outputs or state"):
        graph_of("z")
