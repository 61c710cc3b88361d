"""A sentence encoder: token ids in, and a unit vector out."""

from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME, add_pooling_layer=False, attn_implementation="eager")

    def forward(self, ids):
        # One text at its own length has no padding, and so needs no mask.
        return {"embedding": torch.nn.functional.normalize(self.bert(ids).last_hidden_state.mean(1))}


def tokens(file):
    """One sample for each line."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for line in Path(file).read_text("utf-8").splitlines():
        yield tokenizer(line, truncation=True, max_length=128, return_tensors="pt").input_ids
