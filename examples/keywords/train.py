"""Trains a small keyword spotter on what speak.py wrote, and saves it with its front end.

python examples/keywords/train.py build/keywords
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn

RATE, FRAME, HOP, FRAMES, BANDS = 16000, 512, 320, 49, 40
SAMPLES = FRAME + (FRAMES - 1) * HOP  # just under a second


class LogMel(nn.Module):
    """As torchaudio's MelSpectrogram with center=False, and a logarithm."""

    def __init__(self) -> None:
        super().__init__()
        mels = 2595 * np.log10(1 + np.fft.rfftfreq(FRAME, 1 / RATE) / 700)
        edges = np.linspace(mels[1], mels[-1], BANDS + 2)
        bank = np.stack([np.interp(mels, edges[band : band + 3], (0, 1, 0)) for band in range(BANDS)])
        self.register_buffer("bank", torch.tensor(bank, dtype=torch.float32))
        self.register_buffer("window", torch.hann_window(FRAME).clone())

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        bins = torch.stft(sound, FRAME, HOP, window=self.window, center=False, return_complex=True)
        return torch.log(self.bank @ bins.abs() ** 2 + 1e-3)


def classifier(classes: int) -> nn.Module:
    """Its convolutions have no padding, so that a hop computes one new row of each."""
    layers: list[nn.Module] = []
    for inputs, dilation in ((BANDS, 1), (24, 2), (24, 4)):
        layers += [nn.Conv1d(inputs, 24, 3, dilation=dilation), nn.BatchNorm1d(24), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, classes))


def clips(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The classes are the subfolders, in the order of their names."""
    paths, classes = sorted(folder.glob("*/*.wav")), sorted(folder.iterdir())
    sounds = np.stack([soundfile.read(path, SAMPLES, dtype="float32", fill_value=0)[0] for path in paths])
    return torch.from_numpy(sounds), torch.tensor([classes.index(path.parent) for path in paths])


def main(folder: Path) -> None:
    torch.manual_seed(0)
    sounds, labels = clips(folder / "train")
    front_end, network = LogMel(), classifier(int(labels.max()) + 1)
    features, optimizer = front_end(sounds), torch.optim.AdamW(network.parameters(), 0.005)
    for _ in range(600):
        batch = torch.randint(len(labels), (48,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(features[batch]), labels[batch]).backward()
        optimizer.step()

    model = nn.Sequential(front_end, network, nn.Softmax(dim=1)).eval()
    sounds, labels = clips(folder / "test")
    accuracy = (model(sounds).argmax(1) == labels).float().mean()
    print(f"Float accuracy on {len(labels)} clips of other voices: {accuracy:.1%}")
    torch.export.save(torch.export.export(model, (sounds[:1].clone(),)), folder / "keywords.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
