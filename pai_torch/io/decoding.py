"""Decode image files to upright gray or RGB sample arrays, at the bit depth of the file."""

import os
import struct
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from pai_torch.core.errors import InputError

type ImageSource = str | os.PathLike[str] | Image.Image

MAX_NUM_PIXELS = 120_000_000

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# The exception types with which Pillow, imagecodecs and pillow-heif report a malformed file.
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, RuntimeError, EOFError, IndexError, struct.error)


@dataclass(frozen=True)
class Raster:
    """Samples of dtype uint8, uint16 or float32, shaped (height, width, channels): gray or RGB, then any alpha."""

    samples: NDArray[Any]
    icc_profile: bytes | None


def describe_source(source: ImageSource) -> str:
    """Return the name of `source` for error messages."""
    if isinstance(source, Image.Image):
        return str(getattr(source, "filename", "") or "<PIL image>")
    return os.fspath(source)


def decode_raster(source: ImageSource) -> Raster:
    """Decode the first frame of `source`. Every failure is an `InputError` that names the source and the cause."""
    try:
        with warnings.catch_warnings():
            # MAX_NUM_PIXELS replaces Pillow's lower warning threshold.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            return _decode_pillow_image(source) if isinstance(source, Image.Image) else _decode_file(Path(source))
    except Image.DecompressionBombError:
        cause = f"it exceeds the limit of {MAX_NUM_PIXELS // 10**6} megapixels"
    except UnidentifiedImageError:
        cause = "it is not a JPEG, PNG, WebP, TIFF, BMP or HEIC image, or its header is corrupt or unsupported"
    except InputError as error:
        cause = str(error)
    except _DECODER_ERRORS as error:
        detail = " ".join(str(error).split())
        cause = getattr(error, "strerror", None) or f"the data is truncated or corrupt ({detail})"
    raise InputError(f"Cannot read {describe_source(source)}: {cause}.")


def _decode_file(path: Path) -> Raster:
    with path.open("rb") as file:
        header = file.read(32)
    if not header:
        raise InputError("the file is empty")
    if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS:
        return _decode_heif(path)
    with Image.open(path, formats=_PILLOW_FORMATS) as image:
        _check_num_pixels(*image.size)
        # Pillow reduces 16-bit samples to 8 bits in images of more than one channel, so imagecodecs decodes them.
        if image.format == "PNG" and header[24] == 16:  # The bit depth field of the IHDR chunk.
            samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        elif isinstance(image, TiffImagePlugin.TiffImageFile) and _has_deep_integer_samples(image):
            samples = _decode_deep_tiff(path, image)
        else:
            return _decode_pillow_image(image)
        return _build_raster(samples, image)


def _check_num_pixels(width: int, height: int) -> None:
    if width * height > MAX_NUM_PIXELS:
        raise InputError(f"its size, {width}x{height}, exceeds the limit of {MAX_NUM_PIXELS // 10**6} megapixels")
    if width * height == 0:
        raise InputError(f"its size is {width}x{height}")


def _decode_heif(path: Path) -> Raster:
    try:
        import pillow_heif
    except ImportError:
        raise InputError("HEIC decoding requires the pillow-heif package (pip install pillow-heif)") from None
    # libheif applies the container's rotation, which the EXIF orientation only duplicates.
    heif_file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    _check_num_pixels(*heif_file.size)
    samples = np.atleast_3d(np.asarray(heif_file))
    if heif_file.premultiplied_alpha:
        samples = _unpremultiply_alpha(samples)
    return Raster(samples, heif_file.info.get("icc_profile"))


def _has_deep_integer_samples(image: TiffImagePlugin.TiffImageFile) -> bool:
    return image.mode not in ("I", "F") and image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0] > 8


def _decode_deep_tiff(path: Path, image: TiffImagePlugin.TiffImageFile) -> NDArray[Any]:
    """Return the 12-bit or 16-bit samples of a TIFF file, scaled to 16 bits."""
    if image.mode == "CMYK":
        raise InputError("16-bit CMYK is not supported; convert it to 16-bit RGB or 8-bit CMYK")
    tags = image.tag_v2
    samples = imagecodecs.tiff_decode(path.read_bytes())
    if samples.ndim == 3 and tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        samples = np.moveaxis(samples, 0, -1)
    samples = np.atleast_3d(samples)[..., : len(image.getbands())]
    if tags[ExifTags.Base.BitsPerSample][0] == 12:
        samples = np.rint(samples * (65535 / 4095)).astype(np.uint16)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero
        samples = 65535 - samples
    if tags.get(ExifTags.Base.ExtraSamples) == (1,):  # Associated alpha
        samples = _unpremultiply_alpha(samples)
    return samples


def _unpremultiply_alpha(samples: NDArray[Any]) -> NDArray[Any]:
    max_value = np.iinfo(samples.dtype).max
    alpha = samples[..., -1:]
    colors = np.rint(samples[..., :-1] / np.maximum(alpha, 1) * max_value).clip(max=max_value)
    return np.concatenate([colors.astype(samples.dtype), alpha], axis=-1)


def _decode_pillow_image(image: Image.Image) -> Raster:
    _check_num_pixels(*image.size)
    image.load()
    if _has_signed_bytes(image) and (minimum := np.asarray(image).view(np.int8).min()) < 0:
        raise InputError(f"its signed 8-bit samples include {minimum}, below 0")
    if image.mode.startswith("I"):
        samples = np.asarray(image)
        if samples.min() < 0 or samples.max() > 65535:
            raise InputError(f"its integer samples span {samples.min()} to {samples.max()}, outside 0 to 65535")
        samples = samples.astype(np.uint16)
    elif image.mode in ("F", "CMYK"):
        samples = np.asarray(image)
    else:
        mode = "L" if _is_gray(image) else "RGB"
        samples = np.asarray(image.convert(mode + "A" if image.has_transparency_data else mode))
    return _build_raster(np.atleast_3d(samples), image)


def _has_signed_bytes(image: Image.Image) -> bool:
    """Pillow reads the signed 8-bit samples of a TIFF file as unsigned."""
    return image.mode == "L" and getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat) == (2,)


def _is_gray(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3] and not image.info.get("icc_profile")
    return Image.getmodebase(image.mode) == "L"


def _build_raster(samples: NDArray[Any], image: Image.Image) -> Raster:
    """Apply the orientation and the color space of `image` to its `samples`."""
    orientation = None
    # An EXIF block with an invalid header states no orientation, and does not affect the samples.
    with suppress(SyntaxError):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    icc_profile = image.info.get("icc_profile")
    if image.mode == "CMYK":
        return Raster(_convert_cmyk_to_srgb(samples, icc_profile), None)
    return Raster(samples, icc_profile)


def _convert_cmyk_to_srgb(samples: NDArray[Any], icc_profile: bytes | None) -> NDArray[Any]:
    if icc_profile and icc_profile[16:20] == b"CMYK":
        return imagecodecs.cms_transform(
            np.ascontiguousarray(samples),
            icc_profile,
            imagecodecs.cms_profile("srgb"),
            colorspace="cmyk",
            outcolorspace="rgb",
            planar=False,
        )
    image = Image.frombytes("CMYK", (samples.shape[1], samples.shape[0]), samples.tobytes())
    return np.asarray(image.convert("RGB"))
