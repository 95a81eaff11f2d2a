import dataclasses
import itertools
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.io.images import DecodedImage, read_image, write_image

RGB_PROFILE = imagecodecs.cms_profile("displayp3")
GRAY_PROFILE = imagecodecs.cms_profile("sgray")


def generate_samples(shape, bit_depth=8, seed=0):
    return np.random.default_rng(seed).integers(2**bit_depth, size=shape, dtype=f"uint{bit_depth}")


def extract_samples(image):
    channels = image.pixels if image.alpha is None else torch.cat([image.pixels, image.alpha[None]])
    return (channels.double() * (2**image.bit_depth - 1)).round().permute(1, 2, 0).numpy()


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def write_png_chunks(path, header, data):
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk in [(b"IHDR", header), (b"IDAT", zlib.compress(data)), (b"IEND", b"")]:
            PngImagePlugin.putchunk(file, *chunk)


def build_cmyk_profile():
    """Return a profile that maps cyan to the neutral gray L* = 50, and black ink to L* = 0."""
    inks = itertools.product((0, 1), repeat=4)
    table = b"".join(bytes([0 if black else 128 if cyan else 255, 128, 128]) for cyan, _, _, black in inks)
    curve = bytes(range(256))
    matrix = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    tag = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + curve * 4 + table + curve * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(tag), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(tag)) + tag


@pytest.mark.parametrize("suffix", ["png", "tiff", "bmp", "webp"])
@pytest.mark.parametrize("size", [(31, 33), (80, 48), (5, 7)])
def test_lossless_formats_are_exact(tmp_path, suffix, size):
    samples = generate_samples((*size, 3))
    path = tmp_path / f"image.{suffix}"
    Image.fromarray(samples).save(path, lossless=True)
    image = read_image(str(path))
    assert (image.pixels.dtype, image.alpha, image.bit_depth, image.icc_profile) == (torch.float32, None, 8, None)
    np.testing.assert_array_equal(extract_samples(image), samples)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    bit_depth=st.sampled_from([8, 16]),
    seed=st.integers(0, 99),
)
def test_png_round_trip_is_exact(tmp_path_factory, shape, bit_depth, seed):
    path = tmp_path_factory.mktemp("round_trip") / "image.png"
    samples = generate_samples(shape, bit_depth, seed)
    path.write_bytes(imagecodecs.png_encode(samples))
    image = read_image(path)
    assert (len(image.pixels), image.bit_depth) == (1 if shape[2] < 3 else 3, bit_depth)
    np.testing.assert_array_equal(extract_samples(image), samples)
    write_image(image, path)
    np.testing.assert_array_equal(np.atleast_3d(imagecodecs.png_decode(path.read_bytes())), samples)


def test_every_16_bit_level_round_trips(tmp_path):
    samples = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    image = read_image(Image.fromarray(samples))
    write_image(image, tmp_path / "image.png")
    with Image.open(tmp_path / "image.png") as written:
        np.testing.assert_array_equal(written, samples)
    np.testing.assert_array_equal(image.to_pil(), samples)


def test_12_megapixels_keep_their_size(tmp_path):
    Image.new("L", (4000, 3000), 100).save(tmp_path / "image.jpg")
    write_image(read_image(tmp_path / "image.jpg"), tmp_path / "image.png")
    with Image.open(tmp_path / "image.png") as written:
        assert (written.size, written.mode, written.getextrema()) == ((4000, 3000), "L", (100, 100))


@pytest.mark.parametrize(
    ("num_channels", "options"),
    [
        (1, {"photometric": "minisblack"}),
        (1, {"photometric": "minisblack", "byteorder": ">"}),
        (3, {"photometric": "rgb", "compression": "lzw", "predictor": True}),
        (3, {"photometric": "rgb", "byteorder": ">"}),
        (3, {"photometric": "rgb", "planarconfig": "separate"}),
        (4, {"photometric": "rgb", "extrasample": 2}),
    ],
)
def test_16_bit_tiff_is_exact(tmp_path, num_channels, options):
    samples = generate_samples((5, 7, num_channels), 16)
    stored = samples.transpose(2, 0, 1) if "planarconfig" in options else samples.squeeze()
    (tmp_path / "image.tif").write_bytes(imagecodecs.tiff_encode(stored.copy(), **options))
    np.testing.assert_array_equal(extract_samples(read_image(tmp_path / "image.tif")), samples)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (1000, {"photometric": "miniswhite"}, [64535]),
        (4095, {"photometric": "minisblack", "bitspersample": 12}, [65535]),
        ([100, 200, 300, 13107], {"photometric": "rgb", "extrasample": 1}, [500, 1000, 1500, 13107]),
        ([100, 200, 300, 0], {"photometric": "rgb", "extrasample": 0}, [100, 200, 300]),
    ],
)
def test_tiff_sample_interpretation(tmp_path, stored, options, expected):
    samples = np.full((6, 8, *np.shape(stored)), stored, dtype=np.uint16)
    (tmp_path / "image.tif").write_bytes(imagecodecs.tiff_encode(samples, **options))
    assert extract_samples(read_image(tmp_path / "image.tif"))[0, 0].tolist() == expected


def test_16_bit_cmyk_is_refused(tmp_path):
    (tmp_path / "image.tif").write_bytes(
        imagecodecs.tiff_encode(generate_samples((5, 7, 4), 16), photometric="separated")
    )
    with pytest.raises(InputError, match="16-bit CMYK is not supported"):
        read_image(tmp_path / "image.tif")


def test_interlaced_16_bit_png_is_exact(tmp_path):
    samples = generate_samples((2, 2, 3), 16)
    adam7_passes = [samples[0, 0], samples[0, 1], samples[1]]
    data = b"".join(b"\0" + values.astype(">u2").tobytes() for values in adam7_passes)
    write_png_chunks(tmp_path / "image.png", struct.pack(">IIBBxxB", 2, 2, 16, 2, 1), data)
    np.testing.assert_array_equal(extract_samples(read_image(tmp_path / "image.png")), samples)


def test_float_samples_must_be_in_the_unit_interval():
    image = read_image(Image.new("F", (3, 2), 0.25))
    assert (image.pixels.unique().item(), image.bit_depth) == (0.25, 16)
    for mode, value in [("F", 200.0), ("F", float("nan")), ("I", -1), ("I", 70000)]:
        with pytest.raises(InputError, match="outside 0 to"):
            read_image(Image.new(mode, (3, 2), value))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "bit_depth"), [("jpg", 8), ("webp", 8), ("png", 8), ("png", 16), ("tif", 8), ("tif", 16)]
)
def test_exif_orientation_is_applied_once(tmp_path, suffix, bit_depth, orientation):
    stored = Image.fromarray(generate_samples((5, 7), bit_depth))
    stored.save(tmp_path / f"plain.{suffix}")
    stored.save(tmp_path / f"rotated.{suffix}", exif=build_exif(orientation))
    reference = read_image(tmp_path / f"plain.{suffix}").to_pil()
    reference.info["exif"] = build_exif(orientation).tobytes()
    np.testing.assert_array_equal(
        read_image(tmp_path / f"rotated.{suffix}").to_pil(), ImageOps.exif_transpose(reference)
    )


def test_pillow_source_is_not_modified():
    source = Image.new("RGB", (7, 5))
    source.info["exif"] = build_exif(6).tobytes()
    assert read_image(source).pixels.shape == read_image(source).pixels.shape == (3, 7, 5)
    assert source.size == (7, 5)


def test_heic_is_upright_and_registers_no_plugin(tmp_path):
    stored = Image.new("RGB", (96, 64))
    stored.paste("white", (0, 0, 48, 64))
    heif_file = pillow_heif.from_bytes("RGB", stored.size, stored.tobytes())
    heif_file.save(tmp_path / "photo.heic", exif=build_exif(6).tobytes(), icc_profile=RGB_PROFILE)
    image = read_image(tmp_path / "photo.heic")
    assert image.pixels.shape == (3, 96, 64)
    assert image.pixels[:, :40].min() > 0.95
    assert image.pixels[:, 56:].max() < 0.05
    assert image.icc_profile == RGB_PROFILE
    assert "HEIF" not in Image.OPEN


def test_10_bit_heic_is_read_as_16_bits(tmp_path):
    samples = np.full((65, 67, 3), 30000, dtype=np.uint16)
    pillow_heif.from_bytes("RGB;16", (67, 65), samples.tobytes()).save(tmp_path / "photo.heic", quality=-1)
    image = read_image(tmp_path / "photo.heic")
    assert image.bit_depth == 16
    np.testing.assert_allclose(extract_samples(image), samples, atol=64)


def test_heic_without_decoder_names_the_package(tmp_path, monkeypatch):
    (tmp_path / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(32))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read_image(tmp_path / "photo.heic")


@pytest.mark.parametrize(
    ("palette", "options", "expected"),
    [
        ([10, 20, 30, 200, 0, 0], {}, [[10, 20, 30], [200, 0, 0]]),
        ([10, 10, 10, 200, 200, 200], {}, [[10], [200]]),
        ([10, 20, 30, 200, 0, 0], {"transparency": 0}, [[10, 20, 30, 0], [200, 0, 0, 255]]),
        ([10, 10, 10, 200, 200, 200], {"transparency": b"\x80\xff"}, [[10, 128], [200, 255]]),
    ],
)
def test_palette_is_expanded(tmp_path, palette, options, expected):
    source = Image.frombytes("P", (2, 1), b"\0\1")
    source.putpalette(palette)
    source.save(tmp_path / "image.png", **options)
    assert extract_samples(read_image(tmp_path / "image.png"))[0].tolist() == expected


@pytest.mark.parametrize("bit_depth", [8, 16])
def test_transparent_color_becomes_alpha(tmp_path, bit_depth):
    Image.fromarray(np.array([[7, 9]], dtype=f"uint{bit_depth}")).save(tmp_path / "image.png", transparency=7)
    assert read_image(tmp_path / "image.png").alpha.tolist() == [[0, 1]]


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
@pytest.mark.parametrize(
    ("icc_profile", "expected"), [(None, [0, 255, 255]), (build_cmyk_profile(), [119] * 3)], ids=["none", "gray"]
)
def test_cmyk_is_converted_through_its_profile(tmp_path, suffix, icc_profile, expected):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / f"image.{suffix}", icc_profile=icc_profile)
    image = read_image(tmp_path / f"image.{suffix}")
    assert image.icc_profile is None
    np.testing.assert_allclose(extract_samples(image)[0, 0], expected, atol=2)


@pytest.mark.parametrize(
    ("mode", "icc_profile", "expected"),
    [
        ("RGB", RGB_PROFILE, RGB_PROFILE),
        ("RGB", RGB_PROFILE + bytes(3), RGB_PROFILE + bytes(3)),
        ("L", GRAY_PROFILE, GRAY_PROFILE),
        ("L", RGB_PROFILE, None),
    ],
    ids=["rgb", "padded", "gray", "mismatched"],
)
def test_matching_icc_profile_is_kept(tmp_path, mode, icc_profile, expected):
    Image.new(mode, (8, 8)).save(tmp_path / "image.jpg", icc_profile=icc_profile)
    image = read_image(tmp_path / "image.jpg")
    write_image(image, tmp_path / "image.png")
    assert read_image(tmp_path / "image.png").icc_profile == image.to_pil().info.get("icc_profile") == expected


def test_output_bytes_do_not_depend_on_source_metadata(tmp_path):
    for name in ("first", "second"):
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = name
        source = Image.fromarray(generate_samples((8, 8, 3)))
        source.save(tmp_path / "image.jpg", exif=exif, comment=name, xmp=name.encode(), icc_profile=RGB_PROFILE)
        write_image(read_image(tmp_path / "image.jpg"), tmp_path / f"{name}.png")
    assert (tmp_path / "first.png").read_bytes() == (tmp_path / "second.png").read_bytes()
    with Image.open(tmp_path / "first.png") as written:
        written.load()
        assert set(written.info) == {"icc_profile"}


def test_output_is_clamped_and_rounded(tmp_path):
    pixels = torch.tensor([[[-0.2, 100.4 / 255, 100.6 / 255, 1.7]]], requires_grad=True)
    image = dataclasses.replace(read_image(Image.new("LA", (2, 2))), pixels=pixels, alpha=torch.full((1, 4), 0.2))
    write_image(image, tmp_path / "image.png")
    expected = [[[0, 51], [100, 51], [101, 51], [255, 51]]]
    assert extract_samples(read_image(tmp_path / "image.png")).tolist() == expected
    assert np.asarray(image.to_pil()).tolist() == expected


def test_16_bit_rgb_converts_to_8_bit_pillow_image():
    assert DecodedImage(torch.full((3, 2, 2), 0.2), bit_depth=16).to_pil().getpixel((0, 0)) == (51, 51, 51)


@pytest.mark.parametrize(
    ("image", "error_type"),
    [
        (DecodedImage(torch.full((1, 2, 2), torch.nan)), NonFiniteError),
        (DecodedImage(torch.zeros(2, 2, 2)), InputError),
        (DecodedImage(torch.zeros(1, 2, 2), alpha=torch.ones(1, 2)), InputError),
        (DecodedImage(torch.zeros(1, 2, 2), bit_depth=32), InputError),
    ],
)
def test_invalid_image_keeps_the_existing_file(tmp_path, image, error_type):
    (tmp_path / "image.png").write_bytes(b"existing")
    with pytest.raises(error_type):
        write_image(image, tmp_path / "image.png")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"existing"]


@pytest.mark.parametrize(
    ("create_file", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("hello\n"), "not a JPEG, PNG"),
    ],
)
def test_unreadable_file_names_path_and_cause(tmp_path, create_file, cause):
    create_file(tmp_path / "image.png")
    with pytest.raises(InputError, match=rf"\ACannot read .*image\.png: .*{cause}.*\Z"):
        read_image(tmp_path / "image.png")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.9])
@pytest.mark.parametrize(
    ("suffix", "bit_depth"),
    [("jpg", 8), ("webp", 8), ("bmp", 8), ("heic", 8), ("png", 8), ("png", 16), ("tif", 8), ("tif", 16)],
)
def test_truncated_file_is_refused(tmp_path, suffix, bit_depth, fraction):
    path = tmp_path / f"image.{suffix}"
    source = Image.fromarray(generate_samples((64, 64), bit_depth))
    (pillow_heif.from_pillow(source) if suffix == "heic" else source).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=r"\ACannot read .*image.*corrupt.*\Z"):
        read_image(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", [12001, 20000])
def test_pixel_limit_is_checked_before_decoding(tmp_path, width):
    write_png_chunks(tmp_path / "image.png", struct.pack(">IIBB3x", width, 10000, 8, 2), b"")
    with pytest.raises(InputError, match="limit of 120 megapixels"):
        read_image(tmp_path / "image.png")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_invalid_exif_block_is_ignored(tmp_path, suffix):
    source = Image.fromarray(generate_samples((5, 7, 3)))
    source.save(tmp_path / f"plain.{suffix}", dpi=(72, 72))
    source.save(tmp_path / f"invalid.{suffix}", dpi=(72, 72), exif=b"Exif\0\0not a TIFF header")
    assert read_image(tmp_path / f"invalid.{suffix}").pixels.equal(read_image(tmp_path / f"plain.{suffix}").pixels)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_negative_tiff_samples_are_refused(tmp_path, dtype):
    (tmp_path / "image.tif").write_bytes(imagecodecs.tiff_encode(np.array([[-5, 0], [1, 100]], dtype)))
    with pytest.raises(InputError, match=r"samples .* -5"):
        read_image(tmp_path / "image.tif")
