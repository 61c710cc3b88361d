"""A sliding window, whose slice and concatenation touch only inputs and outputs."""

import torch


class Window(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.score = torch.nn.Linear(4, 2)

    def forward(self, frame, history):
        return {"score": self.score(frame), "history": torch.hstack([history.narrow(1, 4, 8), frame])}


def samples(seed):
    return torch.randn(64, 16, generator=torch.manual_seed(seed)).split([4, 12], dim=1)
