"""Make this recipe's weights and its picture: `python train.py`, in this folder."""

import numpy as np
import scenes
import torch
from model import STRIDE, Detector
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional

torch.manual_seed(0)
model, random, count, steps = Detector(), np.random.default_rng(0), 4000, 2000
centres = model.anchors * STRIDE
pictures, boxes, classes = [], torch.zeros(count, len(centres), 4), torch.zeros(count, len(centres), 2)
for at in range(count):
    picture, shapes = scenes.scene(random)
    pictures.append(torch.from_numpy(scenes.as_input(picture)))
    for x, y, radius, kind in shapes:
        is_near = (centres - torch.tensor([x, y])).abs().amax(1) < 5
        boxes[at, is_near] = torch.tensor([x - radius, y - radius, x + radius, y + radius]).float()
        classes[at, is_near, kind] = 1

optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
for _ in range(steps):
    batch = torch.randint(count, (16,))
    found, logits = model.candidates(torch.cat([pictures[at] for at in batch]))
    has_shape = classes[batch].any(2)
    loss = 10 * functional.binary_cross_entropy_with_logits(logits, classes[batch])
    optimizer.zero_grad()
    (loss + functional.l1_loss(found[has_shape], boxes[batch][has_shape]) / 2).backward()
    optimizer.step()
    schedule.step()
save_file(model.state_dict(), "weights.safetensors")
Image.fromarray(scenes.scene(np.random.default_rng(3))[0]).save("scene.ppm")
