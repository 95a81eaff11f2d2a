"""Time and memory of `pai-torch inpaint` for restored.png, on a 12-megapixel photograph and on a 1-megapixel crop.

Targets: about 1,000 tile evaluations or fewer, under 3 GB, and at most 1.5x the time of the crop.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.processes import run_process

_PHOTOGRAPH = Path(__file__).parents[1] / "docs" / "images" / "scratched_cat.jpg"
_SIZE, _CROP = (4000, 3000), (2000, 1000, 3000, 2000)


def run_inpainting(image: Image.Image, mask: Image.Image) -> tuple[int, float, float]:
    """Return the tile evaluations, the seconds and the peak gigabytes of a fresh process."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        image.save("image.jpg", quality=92)
        mask.save("mask.png")
        arguments = ["inpaint", "--image", "image.jpg", "--mask", "mask.png", "--num-samples", "0", "--json"]
        output, seconds, gigabytes = run_process(["-m", "pai_torch", *arguments], timeout=3600)
        return json.loads(output)["num_denoiser_evaluations"], seconds, gigabytes


def main() -> None:
    # An enlarged photograph with sensor noise.
    pixels = np.array(Image.open(_PHOTOGRAPH).resize(_SIZE, Image.Resampling.LANCZOS)).astype(np.int16)
    pixels += np.random.default_rng(0).integers(-4, 5, pixels.shape, dtype=np.int16)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    masks = {"900-pixel scratch": Image.new("1", _SIZE), "200-pixel object": Image.new("1", _SIZE)}
    ImageDraw.Draw(masks["900-pixel scratch"]).line([(2100, 1300), (2900, 1700)], fill=1, width=6)
    ImageDraw.Draw(masks["200-pixel object"]).circle((2500, 1500), 100, fill=1)
    for name, mask in masks.items():
        num_tiles, seconds, gigabytes = run_inpainting(image, mask)
        _, crop_seconds, _ = run_inpainting(image.crop(_CROP), mask.crop(_CROP))
        print(
            f"{name}: {num_tiles} tiles, {seconds:.0f} s, {gigabytes:.2f} GB; {seconds / crop_seconds:.2f}x the crop",
            flush=True,
        )


if __name__ == "__main__":
    main()
