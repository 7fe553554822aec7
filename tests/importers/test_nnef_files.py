"""The forms in which an NNEF model arrives, and the messages for those that cannot be compiled."""

# ruff: noqa: E402
import shutil

import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("nnef")

from nnef_models import HEADER, entry, random_weights, write, write_quantized

from tvm_cmsis_ext import api
from tvm_cmsis_ext.errors import ModelError

SHAPE = (1, 2, 5, 4)
WEIGHTS = random_weights(w=(3, 2, 2, 2), b=(1, 3))
BODY = """
c = conv(x, w, b, stride = [2, 1]);
r = relu6(c);
y = avg_pool(r, size = [1, 1, 2, 2], border = 'ignore');
"""


@pytest.fixture
def folder(tmp_path):
    write_quantized(tmp_path / "outer" / "net.nnef", SHAPE, BODY, WEIGHTS)
    return tmp_path / "outer" / "net.nnef"


def test_every_container_gives_the_same_code(folder, tmp_path):
    paths = [folder.parent, folder / "graph.nnef"]
    for kind in ("gztar", "tar", "zip"):
        paths += [shutil.make_archive(tmp_path / root.stem, kind, root) for root in (folder, folder.parent)]
    paths.append(shutil.copy(tmp_path / "net.tar.gz", tmp_path / "net.nnef.tgz"))
    paths.append(shutil.copy(tmp_path / "net.tar", tmp_path / "packed.nnef"))
    expected = api.compile(folder, "host").files
    assert all(api.compile(path, "host").files == expected for path in paths)


def test_text_saved_on_windows_gives_the_same_code(folder):
    expected = api.compile(folder, "host").files
    for file in (folder / "graph.nnef", folder / "graph.quant"):
        file.write_text(f"# größe\n{file.read_text()}", "utf-8-sig", newline="\r\n")
    assert api.compile(folder, "host").files == expected


def replacing(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


def truncating(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


FAULTS = {
    "holds no graph.nnef": lambda folder: (folder / "graph.nnef").unlink(),
    "graph.quant is missing": lambda folder: (folder / "graph.quant").unlink(),
    "'data/w.dat' is missing": lambda folder: (folder / "data/w.dat").unlink(),
    "'data/b.dat' is not an NNEF tensor file, or is truncated": truncating("data/b.dat"),
    r"graph\.nnef is malformed": truncating("graph.nnef"),
    r"graph\.quant is malformed": truncating("graph.quant"),
    r"its file has shape \(1, 3\)": lambda folder: shutil.copy(folder / "data/b.dat", folder / "data/w.dat"),
    "leads out of the model's folder": replacing("graph.nnef", "'data/w'", "'../w'"),
    "'stride' must be positive": replacing("graph.nnef", "stride = [2, 1]", "stride = [0, 1]"),
    "expected 'stride' of length 2": replacing("graph.nnef", "stride = [2, 1]", "stride = [1, 1, 2, 1]"),
    "does not match input channels": replacing("graph.nnef", "[1, 2, 5, 4]", "[1, 3, 5, 4]"),
    "border = 'wrap' is not supported": replacing("graph.nnef", "'ignore'", "'wrap'"),
    "values in tensor 'x'": replacing("graph.nnef", "[1, 2, 5, 4]", "[1, 2, 50000, 40000]"),
    r"line 3 has the character '\\xa0'": replacing("graph.quant", '"b": ', '"b":\xa0'),
    "scale must be finite and positive": lambda folder: (folder / "graph.quant").write_text(entry("x", 0.0)),
    "crashes or hangs": lambda folder: (folder / "graph.quant").write_text(entry("x", [])),
    "do not fit shape": lambda folder: (folder / "graph.quant").write_text(entry("x", [1.0] * 7)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faulty_model(folder, capfd, message):
    FAULTS[message](folder)
    with pytest.raises(ModelError, match=message):
        api.inspect(folder)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_truncated_archive(folder, tmp_path, kind):
    archive = tmp_path / shutil.make_archive(tmp_path / "net", kind, folder)
    archive.write_bytes(archive.read_bytes()[:300])
    with pytest.raises(ModelError, match="truncated or corrupt"):
        api.inspect(archive)


def test_one_message_lists_every_refused_operation(tmp_path):
    header = HEADER + "fragment mystery(x: tensor<scalar>) -> (y: tensor<scalar>);\n"
    body = "y = mystery(x); y_state = update(w, w); y_place = argmax_pool(x, size = [1, 1, 2, 2]);"
    with pytest.raises(ModelError, match=r"(?s)mystery: .*custom.*update: .*argmax_pool: not supported"):
        api.inspect(write(tmp_path, SHAPE, body, WEIGHTS, header=header))


@pytest.mark.parametrize("name", ["graph.nnef", "graph.quant", "data/w.dat"])
def test_damaged_files_compile_or_are_refused(folder, name):
    random, whole, refusals = np.random.default_rng(0), np.fromfile(folder / name, np.uint8), 0
    for place in random.integers(0, whole.size, 12):
        np.where(np.arange(whole.size) == place, random.choice(whole), whole).tofile(folder / name)
        try:
            api.inspect(folder)
        except ModelError:
            refusals += 1
    assert refusals
