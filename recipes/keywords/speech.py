"""Synthesizes half a second of a word, or of noise alone. Harmonics of a pitch and hiss are shaped by formants."""

import numpy as np

RATE, LENGTH = 16000, 8000
WORDS = ("go", "no", "noise", "yes")

# Each point of a word has its time, its first two formants in Hz, and how loud the voice and the hiss are.
_POINTS = {
    "go": [(0, 300, 1900, 0, 0), (0.05, 300, 1900, 0.1, 0.6), (0.2, 500, 1200, 1, 0), (0.8, 380, 800, 0.8, 0)],
    "no": [(0, 250, 1300, 0.2, 0), (0.25, 250, 1300, 0.3, 0), (0.35, 520, 1100, 1, 0), (0.8, 380, 800, 0.8, 0)],
    "noise": [(0, 500, 1500, 0, 0)],
    "yes": [(0, 280, 2300, 0.3, 0), (0.3, 560, 1800, 1, 0), (0.55, 560, 1750, 0.8, 0), (0.65, 500, 1700, 0, 0.5)],
}


def spoken(word: str, random: np.random.Generator) -> np.ndarray:
    """Gives 16-bit PCM, with a random speaker, tempo and start, at -50 to -6 dB of full scale."""
    duration = random.uniform(0.6, 0.9) * LENGTH
    time = (np.arange(LENGTH) - random.uniform(0, LENGTH - duration)) / duration
    times, *tracks = np.array(_POINTS[word]).T
    first, second, voice, hiss = (np.interp(time, times, track) for track in tracks)
    pitch, size = random.uniform(90, 240) * (1.1 - 0.2 * time.clip(0, 1)), random.uniform(0.9, 1.15)
    harmonics = np.arange(1, 25)[:, None]
    gains = sum(1 / (1 + ((harmonics * pitch - size * formant) / 90) ** 2) for formant in (first, second, 2600))
    voiced = (gains * np.sin(2 * np.pi * harmonics * pitch.cumsum() / RATE) / harmonics**0.5).sum(0)
    hissed = np.diff(random.normal(0, 0.2, LENGTH + 1))
    wave = (voice * voiced + hiss * hissed) * (20 * np.minimum(time, 1 - time)).clip(0, 1)
    wave += np.convolve(
        random.normal(0, 10 ** random.uniform(-3, -1.3), LENGTH), np.ones(random.integers(1, 5)), "same"
    )
    return (wave / np.abs(wave).max() * 32767 * 10 ** (random.uniform(-50, -6) / 20)).round().astype(np.int16)


def clips(count: int, seed: int) -> list[np.ndarray]:
    """Gives the words in turn."""
    random = np.random.default_rng(seed)
    return [spoken(WORDS[at % len(WORDS)], random)[None] for at in range(count)]
