"""Draws discs and squares of any colour on an uneven, noisy ground."""

import numpy as np

SIDE = 48
SHAPES = ("disc", "square")


def scene(random: np.random.Generator) -> tuple[np.ndarray, list[tuple[float, float, float, int]]]:
    """Gives a camera's bytes as `[y, x, colour]`, and each shape's centre, radius and class."""
    y, x = np.mgrid[:SIDE, :SIDE] + 0.5
    picture = random.uniform(10, 70, 3) + (random.normal(0, 0.4) * x + random.normal(0, 0.4) * y)[..., None]
    shapes: list[tuple[float, float, float, int]] = []
    for _ in range(3):
        radius, kind = random.uniform(5, 9), int(random.integers(2))
        across, down = random.uniform(radius, SIDE - radius, 2)
        if all(max(abs(across - a), abs(down - b)) > radius + r for a, b, r, _ in shapes):
            distance = (np.maximum if kind else np.hypot)(abs(x - across), abs(y - down))
            cover = (radius + 0.5 - distance).clip(0, 1)[..., None]
            picture = picture * (1 - cover) + cover * random.uniform(130, 255, 3)
            shapes.append((across, down, radius, kind))
    return (picture + random.normal(0, 5, picture.shape)).clip(0, 255).round().astype(np.uint8), shapes


def as_input(picture: np.ndarray) -> np.ndarray:
    return (picture.transpose(2, 0, 1)[None] / 255).astype(np.float32)


def pictures(count: int, seed: int) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [as_input(scene(random)[0]) for _ in range(count)]
