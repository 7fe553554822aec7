"""What all the formats share: the command, the refusals, and the folder's promises."""

import json

import pytest

from tvm_cmsis_ext.cli import main
from tvm_cmsis_ext.packages import FORMATS
from tvm_cmsis_ext.testing import Network


@pytest.fixture
def compile_into(tmp_path_factory):
    net, model = Network(0), tmp_path_factory.mktemp("model") / "model.tflite"
    model.write_bytes(net.build(net.dense(net.input((1, 8)), 4)))
    return lambda folder, *words: main(
        ["compile", str(model), "-o", str(folder), "--cpu", "cortex-m0", "--json", *words]
    )


def test_each_format_replaces_the_one_before_and_keeps_every_edited_file(compile_into, tmp_path, capsys):
    (tmp_path / "main.c").write_text("mine")
    for format in [*FORMATS, "folder"]:
        assert compile_into(tmp_path, "--format", format) == 0
        written = json.loads(capsys.readouterr().out)["files"]
        found = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("[!.]*") if path.is_file()}
        assert found == {"main.c", *written}

        last = tmp_path / written[-1]
        generated = last.read_bytes()
        last.write_bytes(generated + b"edit")
        assert compile_into(tmp_path, "--format", format) == 1
        assert "has been edited" in capsys.readouterr().out and last.read_bytes().endswith(b"edit")
        last.write_bytes(generated)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--format loadable --input-rows", "does not go with --input-rows"),
        ("--format loadable --kernels cmsis-nn", "does not go with --kernels cmsis-nn"),
        ("--format loadable --cores 2", "does not go with --cores 2"),
        ("--format loadable --float-abi soft", "takes no float ABI"),
        ("--format arduino --kernels cmsis-nn", "does not go with --kernels cmsis-nn"),
        ("--format arduino --name Arduino", "would hide the header"),
        ("--format arduino --package-version 1.0", "three numbers"),
        ("--format library --kernels cmsis-nn", "give --include"),
        ("--format library --float-abi hard", "needs an FPU"),
        ("--format library --cpu host", "is for a board"),
        ("--format library --package-version 2.0.0", "has no version"),
        ("--float-abi soft", "builds nothing"),
    ],
)
def test_what_a_format_cannot_carry_is_refused(words, cause, compile_into, tmp_path, capsys):
    assert compile_into(tmp_path, *words.split()) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["library", "arduino", "cmsis-pack"])
@pytest.mark.parametrize(
    ("words", "function"), [("--input-rows", "read_input"), ("--cores 2", "second_core")]
)
def test_the_other_formats_carry_it(format, words, function, compile_into, tmp_path):
    assert compile_into(tmp_path, "--format", format, *words.split()) == 0
    assert f"model_{function}" in next(tmp_path.rglob("model.h")).read_text()
