"""Quantizes pretrained networks with the defaults, and measures the generated code's accuracy and cycles.

    pip install timm
    git clone https://github.com/EliSchwartz/imagenet-sample-images
    python scripts/benchmark_quantizing.py imagenet-sample-images [TIMM_MODEL...]

The folder has one ImageNet image of each class, in the order of their names. timm downloads the weights.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image

import tvm_cmsis_ext

MODELS = ("mobilenetv3_small_100.lamb_in1k", "mobilenetv2_100.ra_in1k", "efficientnet_b0.ra_in1k")
SIDE, CROPPED_SHARE = 160, 0.875
CALIBRATING = 200
BATCH = 50


def cropped(path: Path) -> np.ndarray:
    """As timm prepares an image, but for its normalization."""
    image, shorter = Image.open(path).convert("RGB"), int(SIDE / CROPPED_SHARE)
    size = [shorter * length // min(image.size) for length in image.size]
    left, top = (round((length - SIDE) / 2) for length in size)
    image = image.resize(size, Image.Resampling.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
    return np.asarray(image, np.float32) / 255


def measure(name: str, pixels: np.ndarray, labels: np.ndarray, folder: Path) -> str:
    model = timm.create_model(name, pretrained=True).eval()
    mean, deviation = (np.float32(model.pretrained_cfg[key]) for key in ("mean", "std"))
    train, test = np.split(((pixels - mean) / deviation).transpose(0, 3, 1, 2), [CALIBRATING])
    wanted = labels[CALIBRATING:]
    with torch.no_grad():
        found = torch.cat([model(batch).argmax(1) for batch in torch.from_numpy(test).split(BATCH)]).numpy()
    started = time.process_time()
    path = tvm_cmsis_ext.quantize(model, train, folder / "model.onnx", example_inputs=train[:1]).path
    seconds = time.process_time() - started
    accuracy = tvm_cmsis_ext.run(path, "host", test, labels=wanted).accuracy
    cycles = tvm_cmsis_ext.run(path, "cortex-m55", test[:1]).profile.cycles
    return (
        f"| `{name}` | {np.mean(found == wanted):.1%} | {accuracy.share:.1%} | {cycles:,} | {seconds:.0f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    files = sorted(arguments.images.glob("*.JPEG"))
    labels = np.random.default_rng(0).permutation(len(files))
    pixels = np.stack([cropped(files[label]) for label in labels])
    print("| Model | Float | Generated code | Estimated cycles on a typical M55 | CPU time to quantize |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.models:
        with TemporaryDirectory() as folder:
            print(measure(name, pixels, labels, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
