"""A sliding window, whose slice and concatenation touch only inputs and outputs."""

import torch


class Window(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)  # the weights are random on purpose
        self.score = torch.nn.Linear(4, 2)

    def forward(self, frame, history):
        return {"score": self.score(frame), "history": torch.hstack([history.narrow(1, 4, 8), frame])}


def samples(seed):
    return torch.randn(64, 16, generator=torch.manual_seed(seed)).split([4, 12], dim=1)
