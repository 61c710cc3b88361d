"""Train the network, and write its weights and its calibration and evaluation data beside this file."""

from pathlib import Path

import numpy as np
import torch
from model import Digits
from safetensors.torch import save_file
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
HELD_OUT = 400


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]

    model = Digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs := 20)
    for _ in range(epochs):
        for batch in (torch.randperm(len(labels) - HELD_OUT) + HELD_OUT).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()

    hits = model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    print(f"top-1 on {HELD_OUT} held-out digits: {hits.float().mean():.4f}")
    save_file(model.state_dict(), HERE / "weights.safetensors")
    np.savez_compressed(HERE / "calibration.npz", image=images[HELD_OUT : HELD_OUT + 128])
    np.savez_compressed(HERE / "evaluation.npz", image=images[:HELD_OUT], label=labels[:HELD_OUT])


if __name__ == "__main__":
    main()
