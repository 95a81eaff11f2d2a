"""The default network for images. Saved models rebuild it, so its layers are part of the file format."""

from torch import nn

_WIDTHS = 16, 32, 64


def build_cnn(num_channels: int, num_outputs: int) -> nn.Module:
    """Three convolutions with batch normalization, pooled to 3×3 so that any image size works."""
    layers: list[nn.Module] = []
    for width in _WIDTHS:
        convolution = nn.Conv2d(num_channels, width, 3, padding=1, bias=False)
        pooling = nn.AdaptiveAvgPool2d(3) if width == _WIDTHS[-1] else nn.MaxPool2d(2, ceil_mode=True)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(), pooling]
        num_channels = width
    head = nn.Flatten(), nn.Linear(9 * num_channels, 64), nn.ReLU(), nn.Linear(64, num_outputs)
    return nn.Sequential(*layers, *head)
