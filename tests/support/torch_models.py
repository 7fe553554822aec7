"""Small PyTorch models for 8x8 images of digits, written as people write them."""

import torch
from torch import nn
from torch.nn import functional


class ResidualCnn(nn.Module):
    shape = (1, 8, 8)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, groups=16),
            nn.BatchNorm2d(16),
            nn.ReLU6(inplace=True),
            nn.Conv2d(16, 16, 1),
            nn.BatchNorm2d(16),
        )
        self.top = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 10))

    def forward(self, image):
        x = self.stem(image)
        x = self.top(functional.relu(x + self.block(x)))
        return self.head(x.view(x.size(0), -1))


class CausalTcn(nn.Module):
    shape = (8, 8)

    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(8, 24, 3)
        self.dilated = nn.ModuleList(nn.Conv1d(24, 24, 3, dilation=d, padding=2 * d) for d in (1, 2))
        self.head = nn.Linear(24, 10)

    def forward(self, signal):
        x = self.first(functional.pad(signal, (2, 0))).relu()
        for conv in self.dilated:
            x = x + conv(x)[:, :, : -conv.padding[0]].relu()
        return self.head(x[:, :, -1])


class Gru(nn.Module):
    shape = (8, 8)

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, rows):
        outputs, _ = self.gru(rows)
        return self.head(outputs[:, -1])


class Lstm(nn.Module):
    shape = (8, 8)

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, rows):
        _, (hidden, _) = self.lstm(rows)
        return self.head(hidden[-1])


class Transformer(nn.Module):
    shape = (8, 8)

    def __init__(self, causal=False, **options):
        super().__init__()
        self.embed, self.places = nn.Linear(8, 32), nn.Parameter(torch.randn(1, 8, 32) / 4)
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, **options)
        self.mask = nn.Transformer.generate_square_subsequent_mask(8) if causal else None
        self.head = nn.Linear(32, 10)

    def forward(self, rows):
        return self.head(self.encoder(self.embed(rows) + self.places, self.mask).mean(dim=1))


class CausalTransformer(Transformer):
    def __init__(self):
        super().__init__(causal=True, activation="gelu", norm_first=True)
