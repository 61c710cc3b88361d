"""A noise suppressor that takes one frame at a time, and gives a gain for each of its frequency bands."""

import torch
from torch import nn

BANDS, CONTEXT, WIDTH = 24, 3, 32


class Suppressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(BANDS, WIDTH, CONTEXT)
        self.recurrence = nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(2 * WIDTH, BANDS)
        self.register_buffer("history", torch.zeros(1, BANDS, CONTEXT - 1), persistent=False)
        self.register_buffer("hidden", torch.zeros(1, WIDTH), persistent=False)

    def forward(self, frame):
        window = torch.cat([self.history, frame.unsqueeze(-1)], -1)
        features = self.convolution(window).relu().flatten(1)
        self.history, self.hidden = window[..., 1:], self.recurrence(features, self.hidden)
        return {"gains": self.head(torch.cat([features, self.hidden], 1)).sigmoid()}

    def reset(self):
        self.history.zero_()
        self.hidden.zero_()
