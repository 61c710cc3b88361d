"""A keyword spotter that begins at the microphone's samples."""

import torch
from torch import nn


def mel_bank(bins: int, bands: int, rate: int) -> torch.Tensor:
    edges = 700 * ((1 + rate / 1400) ** torch.linspace(0, 1, bands + 2) - 1)
    hertz = torch.linspace(0, rate / 2, bins)
    rising, falling = (
        (hertz - edges[:-2, None]) / edges.diff()[:-1, None],
        (edges[2:, None] - hertz) / edges.diff()[1:, None],
    )
    return torch.minimum(rising, falling).clamp(min=0)


class Spotter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(512), persistent=False)
        self.register_buffer("bank", mel_bank(257, 40, 16000), persistent=False)
        self.cnn = nn.Sequential(nn.Conv1d(40, 24, 4, 2), nn.ReLU(), nn.Conv1d(24, 24, 4, 3), nn.ReLU())
        self.gru = nn.GRU(24, 24, batch_first=True)
        self.head = nn.Linear(24, 4)

    def features(self, pcm: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(pcm / 32768, 512, 256, window=self.window, center=False, return_complex=True)
        bands = torch.log(self.bank @ spectrum.abs() ** 2 + 1e-8)
        return (bands - bands.amax((1, 2), keepdim=True)) / 8 + 1

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(self.cnn(features).mT)[0][:, -1])

    def forward(self, pcm: torch.Tensor) -> torch.Tensor:
        return self.scores(self.features(pcm))
