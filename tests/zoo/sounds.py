"""Front ends for sound as people write them, and sounds for them."""

import math

import torch
import torch.nn.functional as F
from cases import Net
from torch import nn

RATE = 16000


def mel_bank(size=512, bands=40):
    """Triangles that are evenly spaced on the HTK mel scale, as `[bins, bands]`."""
    edges = 700 * (10 ** (torch.linspace(31.7, 2840, bands + 2) / 2595) - 1)
    hertz = torch.linspace(0, RATE / 2, size // 2 + 1)[:, None]
    rising, falling = (hertz - edges[:-2]) / edges.diff()[:-1], (edges[2:] - hertz) / edges.diff()[1:]
    return torch.minimum(rising, falling).clamp(min=0)


def sound(length, level_db, generator):
    """A tone, a sweep, a vowel or noise, as PCM whose peak is at a level."""

    def uniform(low, high):
        return low + (high - low) * float(torch.rand((), generator=generator))

    time, kind = torch.arange(length).double() / RATE, int(uniform(0, 4))
    if kind == 3:
        wave = torch.randn(length, generator=generator).double()
    elif kind == 2:
        pitch, formant = uniform(90, 250), uniform(300, 2500)
        wave = sum(
            torch.sin(2 * math.pi * pitch * n * time) / (1 + abs(pitch * n - formant) / 200) for n in range(1, 30)
        )
    else:
        wave = torch.sin(2 * math.pi * time * (uniform(100, 6000) + kind * uniform(0, 900) * time / time[-1]))
    return (wave / wave.abs().max() * 32768 * 10 ** (level_db / 20)).round().to(torch.int16)


def sounds(model, count, seed, args=None):
    """From -60 to -6 dB of full scale, and silence. A stream gets four hops of each sound."""
    _, (example,) = globals()[model.partition(":")[2]](**args or {})
    generator, hops = torch.Generator().manual_seed(seed), 4 if example.numel() < 256 else 1
    for level in torch.cat([torch.tensor([-math.inf]), torch.linspace(-60, -6, count // hops - 1)]).tolist():
        for pcm in sound(hops * example.numel(), level, generator).view(hops, *example.shape):
            yield (pcm / 32768 if example.is_floating_point() else pcm,)


def _pcm(length):
    return (sound(length, -20, torch.Generator().manual_seed(0))[None],)


def _front_end(forward, length=1600, size=512, **parts):
    return Net(forward, window=torch.hann_window(size), bank=mel_bank(size), **parts), _pcm(length)


def _log_mel(s, pcm):
    spectrum = torch.stft(pcm.float() / 32768, 512, 160, window=s.window, return_complex=True)
    return torch.log(s.bank.T @ spectrum.abs() ** 2 + 1e-6)


def log_mel(length=1600):
    return _front_end(_log_mel, length)


def one_frame():
    def forward(s, pcm):
        return torch.log(torch.fft.rfft(pcm / 32768 * s.window).abs().square() @ s.bank + 1e-6)

    return _front_end(forward, 512)


def _network():
    torch.manual_seed(0)
    return {"conv": nn.Conv1d(40, 16, 3), "gru": nn.GRU(16, 16, batch_first=True), "head": nn.Linear(16, 4)}


def spotter(length=1600):
    """Gives its features too."""

    def forward(s, pcm):
        features = _log_mel(s, pcm)
        return s.head(s.gru(s.conv(features / 8).relu().mT)[0][:, -1]), features

    return _front_end(forward, length, **_network())


def streaming(has_network=True):
    def forward(s, pcm):
        frame = torch.cat([s.overlap, pcm.float() / 32768], 1)
        features = torch.log(torch.fft.rfft(frame * s.window).abs() ** 2 @ s.bank + 1e-6)
        s.overlap.copy_(frame[:, 160:])
        if not has_network:
            return features
        history = torch.cat([s.history, features[..., None] / 8], 2)
        s.history.copy_(history[..., 1:])
        result, hidden = s.gru(s.conv(history).relu().mT, s.hidden)
        s.hidden.copy_(hidden)
        return s.head(result[:, -1]), features

    state = {"overlap": torch.zeros(1, 352), "history": torch.zeros(1, 40, 2), "hidden": torch.zeros(1, 1, 16)}
    return _front_end(forward, 160, **_network(), **state)


def streaming_pcm():
    """Keeps its overlap as integers."""

    def forward(s, pcm):
        frame = torch.cat([s.overlap, pcm], 1)
        s.overlap.copy_(frame[:, 160:])
        return s.head(torch.log(torch.fft.rfft(frame / 32768 * s.window).abs() ** 2 @ s.bank + 1e-6))

    torch.manual_seed(0)
    return _front_end(forward, 160, head=nn.Linear(40, 4), overlap=torch.zeros(1, 352, dtype=torch.int16))


def emphasized():
    """Pre-emphasis by `cat`, a window that is shorter than the FFT, and powers from the two parts."""

    def forward(s, pcm):
        x = pcm.to(torch.float32) * (1 / 32768)
        x = torch.cat([x[:, :1], x[:, 1:] - 0.97 * x[:, :-1]], 1)
        spectrum = torch.stft(x, 512, 160, 400, torch.hamming_window(400), pad_mode="constant", return_complex=True)
        power = spectrum.real**2 + spectrum.imag**2
        return 10 * torch.log10(torch.einsum("bft,fm->bmt", power, s.bank).clamp(min=1e-8))

    return _front_end(forward)


def filtered():
    """Pre-emphasis by a convolution, frames by `unfold`, and magnitudes with an epsilon."""

    def forward(s, pcm):
        x = F.conv1d(F.pad(pcm[:, None].float(), (1, 0), "reflect"), s.taps)[:, 0]
        spectrum = torch.view_as_real(torch.fft.rfft(x.unfold(-1, 400, 160) * s.short, 512, norm="ortho"))
        return torch.log1p(F.linear((spectrum.pow(2).sum(-1) + 1e-3).sqrt(), s.bank.T))

    return _front_end(forward, taps=torch.tensor([[[-0.95, 1.0]]]), short=torch.hann_window(400))


def dft_rows(size):
    angles = 2 * math.pi * torch.outer(torch.arange(size // 2 + 1.0), torch.arange(float(size))) / size
    return [(part * torch.hann_window(size))[:, None] for part in (angles.cos(), -angles.sin())]


def convolved():
    def forward(s, pcm):
        parts = F.conv1d(pcm[:, None] / 32768, s.basis, stride=160)
        return torch.log(s.bank.T @ (parts[:, :129] ** 2 + parts[:, 129:] ** 2) + 1e-6)

    return _front_end(forward, size=256, basis=torch.cat(dft_rows(256)))


def convolved_twice():
    def forward(s, pcm):
        x = pcm.float() / 32768
        real, imag = (F.conv1d(x.unsqueeze(1), part, stride=80, padding=160) for part in (s.cos, s.sin))
        return torch.log2(torch.sqrt(real * real + imag * imag) + 1e-3)

    cos, sin = dft_rows(320)
    return _front_end(forward, size=320, cos=cos, sin=-sin)


def _torchaudio(name, *arguments, **keys):
    import torchaudio

    transform = getattr(torchaudio.transforms, name)(*arguments, **keys)
    return Net(lambda s, x: s.front(x), front=transform), (_pcm(1600)[0] / 32768,)


def spectrogram():
    return _torchaudio("Spectrogram", power=1)


def mel_spectrogram():
    return _torchaudio("MelSpectrogram", n_fft=480, hop_length=160, n_mels=32, norm="slaney")


def mfcc():
    return _torchaudio("MFCC", RATE, 13, melkwargs={"n_mels": 40})


def denoiser():
    def forward(s, pcm):
        spectrum = torch.fft.rfft(pcm / 32768 * s.window)
        return torch.fft.irfft(spectrum * s.mask(torch.log(spectrum.abs() + 1e-3) / 4).sigmoid())

    torch.manual_seed(0)
    return _front_end(forward, 256, 256, mask=nn.Linear(129, 129))


def log_power():
    """Learned filters whose energies span 60 dB."""
    torch.manual_seed(0)
    bank = nn.Conv1d(1, 16, 32, 16, bias=False)
    bank.weight.data *= torch.logspace(0, -3, 8).repeat(2).view(-1, 1, 1)

    def forward(s, x):
        y = s.bank(x[:, None])
        return s.conv(torch.log(y[:, :8] ** 2 + y[:, 8:] ** 2 + 1e-8))

    return Net(forward, bank=bank, conv=nn.Conv1d(8, 4, 3)), (torch.randn(1, 256),)
