import http.server
import io
import json
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

from pai_torch.diffusion import restoration
from pai_torch.io.images import read_image

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def run_command(run_main, small_checkpoint):
    """Return a function that runs a command line in a directory with a 16x16 image.png and its mask.png."""
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)).save("image.png")
    Image.fromarray(np.pad(np.ones((4, 4), dtype=bool), 6)).save("mask.png")

    def run(command_line):
        command, _, options = command_line.partition(" ")
        image_option = "" if "--image" in options else "--image image.png"
        return run_main(f"{command} --prior {small_checkpoint} --num-steps 3 {image_option} {options}")

    return run


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in Path(directory).rglob("*.*")}


@pytest.mark.parametrize(
    "command_line",
    ["inpaint --mask mask.png", "super-resolve --factor 2 --image small.png", "deblur --kernel 0.8 --variant DOU_SONG"],
)
def test_command_writes_every_output(run_command, command_line):
    Image.open("image.png").resize((8, 8)).save("small.png")
    status, stdout, stderr = run_command(f"{command_line} --output-directory out --num-samples 3 --json")
    assert (status, stderr) == (0, "")
    sample_names = [f"samples/sample_00{index}.png" for index in (1, 2, 3)]
    other_names = ["restored.png", "mean.png", "std.png", "comparison.png", "metadata.json"]
    assert sorted(read_files("out")) == sorted(sample_names + other_names)
    metadata = json.loads(stdout)
    assert metadata == json.loads(Path("out/metadata.json").read_text())
    assert metadata["num_denoiser_evaluations"] == 12
    samples = np.stack([np.array(Image.open(f"out/{name}"), dtype=float) for name in sample_names])
    np.testing.assert_allclose(np.array(Image.open("out/mean.png")), samples.mean(0), atol=1)
    std = np.array(Image.open("out/std.png")) / 65535 * metadata["max_std"] * 255
    np.testing.assert_allclose(std, np.sqrt(samples.var(0, ddof=1).mean(-1)), atol=1)


def test_several_images_share_one_prior_and_equal_single_runs(run_command, monkeypatch):
    Image.open("image.png").resize((21, 9)).save("other.png")
    run_command("inpaint --image other.png --num-samples 2 --output-directory single")
    monkeypatch.setattr(restoration, "load_prior", lambda *_, **__: pytest.fail("the prior was loaded again"))
    status, stdout, _ = run_command("inpaint --image image.png other.png --num-samples 2 --output-directory out --json")
    assert status == 0
    assert [json.loads(line)["image"] for line in stdout.splitlines()] == ["image.png", "other.png"]
    assert read_files("out/other")["restored.png"] == read_files("single")["restored.png"]


def test_long_job_prints_its_expected_time_first(run_command, monkeypatch):
    monkeypatch.setattr(restoration, "_MIN_NUM_LONG_JOB_PIXELS", 0)
    assert run_command("inpaint --mask mask.png --num-samples 0")[1].startswith("Expected time: 0:00:")


def test_rotated_phone_photograph_lines_up_with_its_mask_and_loses_its_metadata(run_command):
    exif, hole = Image.Exif(), np.pad(np.ones((4, 4), dtype=bool), ((2, 24), (3, 13)))
    exif[0x0112], exif[0x010E] = 6, "private description"
    Image.open("image.png").resize((30, 20)).save("phone.jpg", exif=exif)
    Image.fromarray(hole).save("upright_mask.png")
    run_command("inpaint --image phone.jpg --mask upright_mask.png --num-samples 2 --output-directory out")
    upright, restored = np.rot90(np.array(Image.open("phone.jpg")), -1), np.array(Image.open("out/restored.png"))
    assert np.array_equal((restored != upright).any(-1), hole)
    assert not any(b"private description" in content for content in read_files("out").values())


@pytest.mark.parametrize("size", [16, 40])
def test_masked_pixels_affect_no_image(run_command, size):
    for name in ("image.png", "mask.png"):
        Image.open(name).crop((0, 0, size, 16)).save(name)
    run_command("inpaint --mask mask.png --output-directory first")
    pixels = np.array(Image.open("image.png"))
    pixels[6:10, 6:10] = 255
    Image.fromarray(pixels).save("image.png")
    run_command("inpaint --mask mask.png --output-directory second")
    first, second = read_files("first"), read_files("second")
    assert len(first) == 13
    assert [name for name in first if first[name] != second[name]] == ["metadata.json"]


def build_exif_with_thumbnail(thumbnail):
    """Return an EXIF block with an empty IFD0, and an IFD1 that points to the JPEG bytes `thumbnail`."""
    entries = struct.pack("<HHII", 0x0201, 4, 1, 44) + struct.pack("<HHII", 0x0202, 4, 1, len(thumbnail))
    return b"Exif\0\0II*\0" + struct.pack("<IHIH", 8, 0, 14, 2) + entries + bytes(4) + thumbnail


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_masked_pixels_and_exif_thumbnail_reach_no_output(run_command, suffix):
    # The hole is one JPEG block, so its content does not change the decoded pixels outside it.
    Image.fromarray(np.pad(np.ones((8, 8), dtype=bool), 8)).save("block_mask.png")
    source, outputs = Image.open("image.png").resize((24, 24)), []
    for color in ("red", "blue"):
        source.paste(color, (8, 8, 16, 16))
        source.resize((12, 12)).save(thumbnail := io.BytesIO(), "JPEG")
        source.save(f"photo.{suffix}", exif=build_exif_with_thumbnail(thumbnail.getvalue()), subsampling=0)
        assert thumbnail.getvalue() in Path(f"photo.{suffix}").read_bytes()
        run_command(f"inpaint --image photo.{suffix} --mask block_mask.png --num-samples 2 --force")
        files = read_files("outputs/photo-inpaint")
        outputs.append(files | {"metadata.json": json.loads(files["metadata.json"]) | {"seconds": None}})
    assert len(outputs[0]) == 7
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("options", "fraction", "text"),
    [
        ("", 16 / 256, "6.2%"),
        ("--invert-mask", 240 / 256, "93.8%"),
        ("--dilate-mask 1", 36 / 256, "14.1%"),
        ("--image large.png --mask pixel_mask.png", 1 / 4096, "0.024%"),
    ],
)
def test_summary_gives_the_masked_fraction(run_command, options, fraction, text):
    Image.open("image.png").resize((64, 64)).save("large.png")
    Image.fromarray(np.pad([[True]], (31, 32))).save("pixel_mask.png")
    _, stdout, _ = run_command(f"inpaint --mask mask.png --num-samples 0 --output-directory out {options}")
    assert f"Filled {text} of the pixels." in stdout
    assert json.loads(Path("out/metadata.json").read_text())["masked_fraction"] == fraction


def test_exact_estimate_has_a_finite_psnr_in_json(run_command, monkeypatch):
    monkeypatch.setattr(restoration, "compute_psnr", lambda estimate, truth: float("inf"))
    assert json.loads(run_command("inpaint --num-samples 0 --json")[1])["psnr"] == 100


def test_rotated_heic_photograph_lines_up_with_its_mask(run_command):
    exif, hole = Image.Exif(), np.pad(np.ones((4, 4), dtype=bool), ((2, 58), (3, 41)))
    exif[0x0112], stored = 6, Image.open("image.png").convert("L").convert("RGB").resize((64, 48))
    pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save("phone.heic", exif=exif.tobytes(), quality=95)
    Image.fromarray(hole).save("upright_mask.png")
    run_command("inpaint --image phone.heic --mask upright_mask.png --num-samples 0 --output-directory out")
    restored = np.array(Image.open("out/restored.png"))
    assert np.array_equal((restored != np.asarray(pillow_heif.open_heif("phone.heic"))).any(-1), hole)
    assert np.abs(restored - np.rot90(np.array(stored, dtype=float), -1))[~hole].mean() < 10


@pytest.mark.parametrize(
    ("command_line", "factor"),
    [("inpaint --mask mask.png", 1), ("deblur --kernel 0.8 --noise-std 0.1", 1), ("super-resolve --factor 2", 2)],
)
def test_outputs_keep_alpha_and_the_icc_profile(run_command, command_line, factor):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    source, alpha = Image.open("image.png"), np.full((16, 16), 255, dtype=np.uint8)
    alpha[:3] = 0
    source.putalpha(Image.fromarray(alpha))
    source.save("layer.png", icc_profile=profile)
    run_command(f"{command_line} --image layer.png --num-samples 2 --output-directory out")
    expected = Image.fromarray(alpha).resize((16 * factor, 16 * factor), Image.Resampling.BILINEAR)
    for name in ("restored.png", "mean.png", "samples/sample_001.png"):
        with Image.open(f"out/{name}") as output:
            assert output.info["icc_profile"] == profile
            np.testing.assert_allclose(np.array(output.getchannel("A"), dtype=int), expected, atol=1)


@pytest.mark.parametrize(("mode", "file_name"), [("P", "source.png"), ("CMYK", "source.tif")])
def test_palette_and_cmyk_images_keep_their_colors(run_command, mode, file_name):
    source = Image.open("image.png").convert(mode)
    source.save(file_name)
    run_command(f"inpaint --image {file_name} --mask mask.png --num-samples 0 --output-directory out --no-plot")
    is_observed = ~np.array(Image.open("mask.png"))
    restored, expected = np.array(Image.open("out/restored.png")), np.array(source.convert("RGB"))
    assert np.array_equal(restored[is_observed], expected[is_observed])


@pytest.mark.parametrize("num_channels", [1, 3])
def test_outputs_keep_every_bit_of_16_bit_observed_pixels(run_command, num_channels):
    samples = np.random.default_rng(0).integers(0, 2**16, (16, 16, num_channels), dtype=np.uint16)
    Path("deep.png").write_bytes(imagecodecs.png_encode(samples))
    run_command("inpaint --image deep.png --mask mask.png --num-samples 3 --output-directory out")
    is_observed = ~np.array(Image.open("mask.png"))
    for name in ("restored.png", "mean.png", "samples/sample_001.png"):
        output = np.atleast_3d(imagecodecs.png_decode(Path("out", name).read_bytes()))
        assert np.array_equal(output[is_observed], samples[is_observed])


@pytest.mark.parametrize(
    ("scheduler_options", "options"),
    [
        ({"variance_type": "learned_range"}, {"out_channels": 6}),
        ({"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"}, {}),
        ({}, {"in_channels": 1, "out_channels": 1}),
    ],
)
def test_each_kind_of_checkpoint_restores_an_image(run_command, save_checkpoint, scheduler_options, options):
    Image.open("image.png").convert("L").resize((21, 18)).save("gray.png")
    directory = save_checkpoint(scheduler_options, **options)
    assert run_command(f"inpaint --image gray.png --prior {directory} --num-samples 2 --output-directory out")[0] == 0
    assert read_image("out/restored.png").pixels.shape == (1, 18, 21)


def test_color_image_for_a_gray_prior_is_refused_before_any_output(run_command, save_checkpoint):
    Image.open("image.png").convert("L").save("gray.png")
    directory = save_checkpoint(in_channels=1, out_channels=1)
    status, _, stderr = run_command(f"inpaint --image gray.png image.png --prior {directory}")
    assert (status, "image.png: the image is in color" in stderr) == (2, True)
    assert not Path("outputs").exists()


def test_earlier_output_needs_force_and_an_input_is_never_replaced(run_command):
    directory = Path("outputs/image-inpaint")
    run_command("inpaint --num-samples 3")
    (directory / "notes.txt").write_text("notes")
    files = read_files(directory)
    status, _, stderr = run_command("inpaint --seed 1")
    assert (status, "--force" in stderr) == (2, True)
    status, _, stderr = run_command(f"inpaint --force --image {directory}/mean.png --output-directory {directory}")
    assert (status, "would replace the input" in stderr) == (2, True)
    assert run_command("inpaint --force --mask missing.png")[0] == 2
    assert read_files(directory) == files
    assert run_command("inpaint --force --num-samples 0")[0] == 0
    assert sorted(read_files(directory)) == ["comparison.png", "metadata.json", "notes.txt", "restored.png"]


def test_slow_run_writes_the_estimate_and_names_the_option(run_command, monkeypatch):
    monkeypatch.setattr(restoration, "_MAX_DEFAULT_SAMPLING_SECONDS", 0)
    assert "--num-samples" in run_command("inpaint --output-directory out")[1]
    assert sorted(read_files("out")) == ["comparison.png", "metadata.json", "restored.png"]


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("inpaint --image missing.png", "missing.png"),
        ("inpaint --image text.png", "text.png"),
        ("inpaint --image image.png text.png", "text.png"),
        ("inpaint --image image.png ./image.png", "share an output directory"),
        ("inpaint --mask small_mask.png", "8x8"),
        ("inpaint --image small_mask.png image.png --mask small_mask.png", "image.png: The mask"),
        ("inpaint --image small_mask.png image.png --num-samples 2000000", "image.png: num_samples"),
        ("inpaint --image pixel.png", "1x1"),
        ("inpaint --noise-std 25", "0-1 scale"),
        ("inpaint --noise-std nan", "0-1 scale"),
        ("inpaint --num-steps 0", "--num-steps"),
        ("inpaint --num-samples 99999999999", "num_samples"),
        ("inpaint --seed 99999999999999999999999", "seed"),
        ("inpaint --device gpu", "device"),
        ("inpaint --prior ./missing", "./missing"),
        ("inpaint --output-directory image.png/out", "not a writable directory"),
        ("super-resolve --factor 1000", "megapixels"),
        ("deblur", "--kernel"),
        ("deblur --kernel missing.csv", "missing.csv"),
        pytest.param(
            "inpaint --device cuda", "not available", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA")
        ),
    ],
)
def test_bad_input_gives_one_line_and_no_output(run_command, command_line, cause):
    Path("text.png").write_text("text")
    Image.new("L", (1, 1)).save("pixel.png")
    Image.fromarray(np.eye(8, dtype=bool)).save("small_mask.png")
    paths = set(Path().iterdir())
    status, stdout, stderr = run_command(command_line)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr
    assert set(Path().iterdir()) == paths


def run_script(name, *arguments, **environment):
    command = [sys.executable, SCRIPTS_DIRECTORY / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def test_offline_without_a_cached_model_names_the_cause(photograph_path, tmp_path):
    arguments = "--image", photograph_path, "--output-directory", tmp_path / "out"
    process = run_script("fps_smc_inpaint.py", *arguments, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "cache"))
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert "not cached" in process.stderr
    assert not (tmp_path / "out").exists()


def test_download_accepts_any_timeout(photograph_path, tmp_path):
    """The server lists a checkpoint's files, and refuses them. A timeout of years must not overflow before that."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            entry = {"type": "file", "path": "config.json", "size": 2, "oid": "0" * 40}
            information = {"id": "a/b", "sha": "0" * 40, "siblings": [{"rfilename": "config.json"}]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps([entry] if "/tree/" in self.path else information).encode())

        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_error(403)

    requested_paths = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_ETAG_TIMEOUT": str(10**9)}
        arguments = "--image", photograph_path, "--output-directory", tmp_path / "out", "--prior", "a/b"
        process = run_script("fps_smc_inpaint.py", *arguments, **environment, HF_HUB_CACHE=str(tmp_path / "cache"))
        server.shutdown()
    assert (process.returncode, bool(requested_paths)) == (2, True), process.stderr


def test_inpainting_script_on_the_pretrained_checkpoint(photograph_path, tmp_path):
    arguments = "--image", photograph_path, "--output-directory", tmp_path, "--num-samples", "4", "--num-steps", "10"
    process = run_script("fps_smc_inpaint.py", *arguments)
    assert process.returncode == 0, process.stderr
    assert "leaked" not in process.stderr
    assert "--mask" in process.stdout.splitlines()[0]
    truth, restored = (np.array(Image.open(path), dtype=float) for path in (photograph_path, tmp_path / "restored.png"))
    hole = np.pad(np.ones((16, 16), dtype=bool), 8)
    assert np.array_equal(restored[~hole], truth[~hole])
    rmse = np.sqrt(np.mean((restored - truth)[hole] ** 2))
    assert rmse < 40
    assert 0.5 < 255 * json.loads((tmp_path / "metadata.json").read_text())["mean_std"] / rmse < 2


def test_super_resolution_script_beats_bicubic_interpolation(photograph_path, tmp_path):
    truth = Image.open(photograph_path)
    small = truth.resize((16, 16), Image.Resampling.BICUBIC)
    small.save(tmp_path / "small.png")
    arguments = "--image", tmp_path / "small.png", "--output-directory", tmp_path, "--factor", "2", "--num-samples", "0"
    process = run_script("fps_smc_super_resolve.py", *arguments)
    assert process.returncode == 0, process.stderr
    restored_error, bicubic_error = (
        np.mean((np.array(image, dtype=float) - np.array(truth)) ** 2)
        for image in (Image.open(tmp_path / "restored.png"), small.resize((32, 32), Image.Resampling.BICUBIC))
    )
    assert restored_error < 0.9 * bicubic_error
