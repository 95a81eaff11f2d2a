import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from pai_torch.core.errors import InputError
from pai_torch.io.kernels import read_kernel

KERNEL = [[0.125, 2, 0], [-1, 0.5, 3]]


@pytest.mark.parametrize(
    "text",
    [
        "0.125,2,0\n-1,0.5,3",
        "0.125, 2, 0,\n-1, 0.5, 3,\n",
        "0.125 , 2 , 0\n-1 , 0.5 , 3\n",
        "0.125;2;0\n;;\n-1;0.5;3\n",
        "0,125;2;0\r\n-1;0,5;3\r\n",
        "0,125\t2\t0\n-1\t0,5\t3\n",
        "0,125 2 0\n-1 0,5 3\n",
        '"0,125",2,0\n-1,"0,5",3\n',
        '"0.125","2","0"\n"-1","0.5","3"\n',
        "\ufeff0.125\t2\t0\r-1\t.5\t3\r",
        "# motion; 2, 3\n\n  1.25e-01   2  0\n \N{MINUS SIGN}1  0.5 +3  # last row\n\n",
    ],
)
def test_text_dialects_give_the_same_kernel(tmp_path, text):
    (tmp_path / "kernel.csv").write_bytes(text.encode())
    kernel = read_kernel(str(tmp_path / "kernel.csv"))
    assert kernel.dtype == torch.float64
    assert kernel.tolist() == KERNEL


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    kernel=arrays(np.float64, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e6, 1e6)).filter(np.any),
    delimiter=st.sampled_from([",", ", ", ";", "\t", " "]),
)
def test_savetxt_round_trip_is_exact(tmp_path_factory, kernel, delimiter):
    path = tmp_path_factory.mktemp("round_trip") / "kernel.txt"
    np.savetxt(path, kernel, delimiter=delimiter, header="kernel")
    np.testing.assert_array_equal(read_kernel(path), kernel)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no nonzero value"),
        (b"0 0\n0 0", "no nonzero value"),
        (b"1 2\n\n3", "line 3 has 1 values, but the first row has 2"),
        (b"1,,2\n3,4,5", "line 1 has ''"),
        (b"\t1\t2\n3\t4\t\n", "line 1 has ''"),
        (b"#DIV/0!,2\n1,2", "line 1 has '#DIV/0!'"),
        (b"a,b\n1,2", "line 1 has 'a'"),
        (b"0,1\n0.25,0.25\n0.25,0.25", "column indices"),
        (b"0,1,2,3\n0.25,0.25,0.25,0.25", "column indices"),
        (b"0,1,2\n0.1,0.2,0.1\n0.2,0.2,0.2", "column indices"),
        (b"0,1,2,1\n1,2,4,2\n2,1,2,1", "row indices"),
        (b"1 nan\n1 1", "row 1, column 2 is nan"),
        (b"1,024;2\n3;4", "line 1 has '1,024'"),
        (b"1,5;2.5\n3;4", "line 1 has '1,5'"),
        (b"0,25\n0,5\n0,25\n", "either one number or two"),
        ("1 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_text_names_the_cause(tmp_path, content, cause):
    (tmp_path / "kernel.txt").write_bytes(content)
    with pytest.raises(InputError, match=rf"kernel\.txt: .*{cause}"):
        read_kernel(tmp_path / "kernel.txt")


@pytest.mark.parametrize("kernel", [[[0, 1, 2], [1, 2, 1], [2, 1, 0]], [[0, 1, 0], [1, 2, 1]]])
def test_integer_kernel_may_start_with_consecutive_values(tmp_path, kernel):
    np.savetxt(tmp_path / "kernel.txt", kernel, fmt="%d")
    assert read_kernel(tmp_path / "kernel.txt").tolist() == kernel


@pytest.mark.parametrize("array", [np.array(KERNEL, ">f4"), np.asfortranarray(KERNEL), np.array([[KERNEL]])])
def test_npy_is_exact(tmp_path, array):
    np.save(tmp_path / "kernel.npy", array)
    assert read_kernel(tmp_path / "kernel.npy").tolist() == KERNEL


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[{}]]), "not a complete .npy file of numbers"),
        (np.ones((2, 2), complex), "complex128"),
        (np.ones(3), r"shape is \(3,\)"),
        (np.ones((2, 3, 3)), r"shape is \(2, 3, 3\)"),
        (np.array([[1, np.inf]]), "not finite"),
    ],
)
def test_invalid_npy_names_the_cause(tmp_path, array, cause):
    np.save(tmp_path / "kernel.npy", array)
    with pytest.raises(InputError, match=cause):
        read_kernel(tmp_path / "kernel.npy")


@pytest.mark.parametrize("suffix", ["npy", "png", "txt"])
def test_missing_and_empty_files_are_refused(tmp_path, suffix):
    path = tmp_path / f"kernel.{suffix}"
    with pytest.raises(InputError, match="No such file"):
        read_kernel(path)
    path.touch()
    with pytest.raises(InputError, match=path.name):
        read_kernel(path)


@pytest.mark.parametrize(
    ("name", "samples", "expected"),
    [
        ("gray.PNG", np.uint8([[0, 51, 255]]), [[0, 0.2, 1]]),
        ("deep.png", np.uint16([[0, 1, 65535]]), [[0, 1 / 65535, 1]]),
        ("rgba.png", np.uint8([[[255, 255, 255, 0], [255, 255, 255, 51]]]), [[0, 0.2]]),
        ("float.tif", np.float32(KERNEL), KERNEL),
    ],
)
def test_image_is_not_normalized(tmp_path, name, samples, expected):
    Image.fromarray(samples).save(tmp_path / name)
    np.testing.assert_allclose(read_kernel(tmp_path / name), expected, rtol=1e-15)


def test_colormapped_image_is_refused(tmp_path):
    Image.new("RGB", (3, 3), (68, 1, 84)).save(tmp_path / "kernel.png")
    with pytest.raises(InputError, match="color image"):
        read_kernel(tmp_path / "kernel.png")
