"""Label files, and the accuracy that they give."""

import numpy as np
import pytest
from conftest import ROOT

from tvm_cmsis_ext import Error
from tvm_cmsis_ext.cli import main
from tvm_cmsis_ext.data import labels
from tvm_cmsis_ext.layers import Quantization, Tensor

DIGITS = ROOT / "examples" / "digits"
SCORES = Tensor("scores", (1, 4), "float32")


def read(content, tmp_path):
    (path := tmp_path / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return labels.fitted(path, 3, SCORES).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "2\n0\n3\n",
        "\ufeff2\r\n0\r\n\r\n3",
        "2, 0, 3",
        "2 0  3\n",
        "# from savetxt\n2.000e+00\n0.000e+00\n3.000e+00\n",
        "digit\n2\n0\n3\n",
        ',Label\n0,"2"\n1,0\n2,3\n',
        "Test set, May\n\nfile;label\na b.png;2\nc.png;0\n;\nd.png;3\n",
        "0\t0\t1\t0\n1\t0\t0\t0\n0\t0\t0\t1\n",
    ],
)
def test_text_as_people_save_it(content, tmp_path):
    assert read(content, tmp_path) == [2, 0, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no labels"),
        ("2\n0\n", "there are 3 samples"),
        ("2\n1\n4\n", "label number 3 is 4, not a class index from 0 to 3"),
        ("2\n0.5\n1\n", "label number 2 is 0.5"),
        ("label\ncat\ndog\ncat\n", "line 2: 'cat' is not a class index"),
        ("id,label\n0,2\n1,\n2,3\n", "line 3: '' is not a class index"),
        ("a,b\n0,2\n1,0\n2,3\n", "exactly one must be called"),
        ("0,2\n1,0\n2,3\n", r"shape \(3, 2\)"),
        ("2\n0\n3\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_text_names_the_cause(content, message, tmp_path):
    with pytest.raises(Error, match=message):
        read(content, tmp_path)


def test_an_archive_may_hold_the_inputs_too(tmp_path):
    np.savez(tmp_path / "test.npz", input_0=np.zeros((3, 5)), labels=np.eye(4)[[2, 0, 3]])
    assert labels.fitted(tmp_path / "test.npz", 3, SCORES).tolist() == [2, 0, 3]


@pytest.mark.parametrize(
    ("output", "values", "classes"),
    [
        (SCORES, [[[0, 2, 2, 1]]], [1]),
        (Tensor("index", (1,), "int32"), [[7], [2]], [7, 2]),
        (Tensor("logit", (1,), "float32"), [[0.2], [-3]], [1, 0]),
        (Tensor("probability", (1,), "int8", Quantization(1 / 256, -128)), [[-20], [20]], [0, 1]),
        (Tensor("pixels", (1, 2, 1, 3), "float32", layout="NCHW"), [[[[[1, 0, 1]], [[0, 1, 0]]]]], [0, 1, 0]),
    ],
)
def test_each_kind_of_output_gives_classes(output, values, classes):
    assert labels.predicted(np.array(values, output.dtype), output).tolist() == classes


def test_run_prints_the_accuracy_of_the_generated_code(tmp_path, capsys):
    (tmp_path / "labels.txt").write_text("0 1 2 3 4 5 6 7 8 0")
    words = ["run", str(DIGITS / "digits.tflite"), "--cpu", "host", "--labels", str(tmp_path / "labels.txt")]
    assert main([*words, "--input", str(DIGITS / "samples.npy")]) == 0
    assert "Accuracy: 90.00% (9 of 10)" in capsys.readouterr().out
    assert main(words) == 1
    assert "give --input" in capsys.readouterr().err
