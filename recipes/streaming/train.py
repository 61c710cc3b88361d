"""Make this recipe's data and weights: `python train.py FOLDER`, with the five recordings that the README names."""

import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from model import BANDS, CONTEXT, WIDTH, Suppressor
from safetensors.torch import save_file

RATE, WINDOW, HOP = 16_000, 400, 160


def band_powers(sound):
    """For each 10 ms, in triangular bands that are evenly spaced on the mel scale."""
    power = torch.stft(sound, WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True).abs().square()
    mels = torch.log1p(torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
    distances = mels * (BANDS + 1) / mels[-1] - torch.arange(1, BANDS + 1)[:, None]
    return ((1 - distances.abs()).clamp(min=0) @ power).mT


def example(speech):
    """The features of speech in noise of some colour and level, and the gains that would leave the speech."""
    spectrum = torch.fft.rfft(torch.randn(len(speech)))
    noise = torch.fft.irfft(spectrum * torch.linspace(1, 100, len(spectrum)) ** -torch.rand(()), len(speech))
    noise *= speech.std() / noise.std() * 10 ** -torch.rand(())
    wanted, unwanted = band_powers(speech), band_powers(noise)
    return (band_powers(speech + noise) + 1e-4).log10() / 2, (wanted / (wanted + unwanted)).sqrt()


def batch(speech, count):
    starts = torch.randint(len(speech) - RATE, (count,))
    features, gains = zip(*(example(speech[start : start + RATE]) for start in starts), strict=True)
    return torch.stack(features)[:, :100], torch.stack(gains)[:, :100]


def run(model, features):
    model.history, model.hidden = torch.zeros(len(features), BANDS, CONTEXT - 1), torch.zeros(len(features), WIDTH)
    return torch.stack([model(frames)["gains"] for frames in features.unbind(1)], 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    sounds = [torch.from_numpy(soundfile.read(x, dtype="float32")[0]) for x in sorted(Path(sys.argv[1]).glob("*.wav"))]
    held_out, training = torch.cat(sounds[:2]), torch.cat(sounds[2:])
    model = Suppressor()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1)
    for _ in range(400):
        features, gains = batch(training, 16)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(run(model, features), gains).backward()
        optimizer.step()
    features, gains = (x[None, :1000] for x in example(held_out))
    print(
        f"mean squared error {(run(model, features) - gains).square().mean():.4f}, of a variance of {gains.var():.4f}"
    )
    save_file(model.state_dict(), "weights.safetensors")
    np.save("calibration.npy", batch(training, 4)[0].half().numpy())
    np.save("evaluation.npy", features[0].half().numpy())
