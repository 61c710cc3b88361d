"""Make this recipe's weights and WAV files: `python train.py`, in this folder."""

from pathlib import Path

import numpy as np
import soundfile
import speech
import torch
from model import Spotter
from safetensors.torch import save_file

torch.manual_seed(0)
model, count = Spotter(), 1600
features, labels = (
    model.features(torch.from_numpy(np.concatenate(speech.clips(count, seed=0)))),
    torch.arange(count) % 4,
)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for _ in range(1000):
    batch = torch.randint(count, (32,))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model.scores(features[batch]), labels[batch]).backward()
    optimizer.step()
save_file(model.state_dict(), "weights.safetensors")

for at, clip in enumerate(speech.clips(12, seed=2)):
    (folder := Path("sounds", speech.WORDS[at % 4])).mkdir(parents=True, exist_ok=True)
    soundfile.write(folder / f"{at // 4}.wav", clip[0], speech.RATE)
