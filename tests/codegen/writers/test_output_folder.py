"""Writing the output folder: whole or not at all, and never at the cost of a user's file."""

import multiprocessing
import os
import signal
from itertools import count
from pathlib import Path

import pytest

from tvm_cmsis_ext.codegen.writers.folder import write_folder
from tvm_cmsis_ext.codegen.writers.names import check_name
from tvm_cmsis_ext.codegen.writers.signature import signed
from tvm_cmsis_ext.errors import Error


def output(version, *names):
    return {name: signed(name, f"{version}\n") for name in (*names, "CMakeLists.txt", "zephyr/module.yml")}


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_text() for p in folder.rglob("*") if p.is_file()}


OLD, NEW = output("old", "a.c", "a.h", "a_kernels.S"), output("new", "a.c", "a.h")


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path / "some" / "folder", OLD)
    return tmp_path / "some" / "folder"


@pytest.mark.parametrize("new", [NEW, output("renamed", "b.c", "b.h")])
def test_stale_files_go_and_the_users_stay(folder, new):
    users = {"main.c": "int main;", "backup.c": OLD["a.c"], "zephyr/Kconfig": "", "empty.h": ""}
    for name, text in users.items():
        (folder / name).write_text(text)
    write_folder(folder, new)
    assert contents(folder) == new | users


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("CMakeLists.txt", "project(mine)", "was not written by"), ("a.h", OLD["a.h"] + "int x;", "edited")],
)
def test_a_users_file_is_not_overwritten(folder, name, text, cause):
    (folder / name).write_text(text)
    with pytest.raises(Error, match=f"{name} .*{cause}"):
        write_folder(folder, NEW)
    assert contents(folder) == OLD | {name: text}


def test_an_edited_stale_file_stays(folder):
    (folder / "a_kernels.S").write_text(OLD["a_kernels.S"] + "nop\n")
    write_folder(folder, NEW)
    assert (folder / "a_kernels.S").read_text().endswith("nop\n")


def test_changed_line_endings_are_no_edit(folder):
    for name, text in OLD.items():
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode())
    write_folder(folder, NEW)
    assert contents(folder) == NEW


def disturb(monkeypatch, method, call, disturbance):
    original, calls = getattr(Path, method), iter(range(100))

    def disturbed(*arguments):
        if next(calls) == call:
            disturbance()
        return original(*arguments)

    monkeypatch.setattr(Path, method, disturbed)


def fill_the_disk():
    raise OSError(28, "No space left on device")


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(("method", "call"), [("write_bytes", 2), *(("replace", call) for call in range(5))])
def test_a_failure_leaves_the_earlier_output_whole(folder, monkeypatch, method, call):
    disturb(monkeypatch, method, call, fill_the_disk)
    with pytest.raises(Error, match="No space left"):
        write_folder(folder, NEW)
    assert contents(folder) == OLD


@pytest.mark.parametrize(("method", "expected"), [("write_bytes", OLD), ("replace", NEW)])
def test_an_interrupt_leaves_one_whole_output(folder, monkeypatch, method, expected):
    disturb(monkeypatch, method, 2, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        write_folder(folder, NEW)
    signal.signal(signal.SIGINT, previous)
    assert contents(folder) == expected


def in_a_process(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def test_compiles_at_once_take_turns(folder):
    outputs = [output(name, f"{name}.c", f"{name}.h") for name in "abcd"]

    def write_often(files):
        for _ in range(25):
            write_folder(folder, files)

    for process in [in_a_process(write_often, files) for files in outputs]:
        process.join()
        assert process.exitcode == 0
    assert contents(folder) in outputs


@pytest.mark.parametrize("new", [NEW, output("renamed", "b.c", "b.h")])
def test_a_kill_leaves_no_mix_that_builds_and_the_next_compile_mends_it(folder, monkeypatch, new):
    def write_until(call):
        disturb(monkeypatch, "replace", call, lambda: os.kill(os.getpid(), signal.SIGKILL))
        write_folder(folder, new)

    for call in count():
        write_folder(folder, OLD)
        assert contents(folder) == OLD
        (process := in_a_process(write_until, call)).join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        left = {name: text for name, text in contents(folder).items() if not name.startswith(".")}
        assert OLD.keys() & new.keys() <= left.keys()
        for header in (name for name in left if name.endswith(".h") and "#error" not in left[name]):
            whole = OLD if left[header] == OLD.get(header) else new
            assert whole.items() <= left.items()
    assert call > len(new) and contents(folder) == new


def package(version, name):
    return {f"src/{name}.h": signed(f"{name}.h", version), f"{name}.bin": f"\0 {version}".encode()}


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def test_each_format_replaces_any_other(folder):
    for name in "ab":
        write_folder(folder, package("old", name))
        assert names(folder) == {".tvm-cmsis-files", "src", f"src/{name}.h", f"{name}.bin"}
    write_folder(folder, NEW)
    assert contents(folder) == NEW and "src" not in names(folder)


def test_an_edited_or_foreign_binary_is_neither_overwritten_nor_deleted(tmp_path):
    write_folder(tmp_path, package("old", "a"))
    (tmp_path / "a.bin").write_bytes(b"\0old")
    with pytest.raises(Error, match=r"a\.bin has been edited"):
        write_folder(tmp_path, package("new", "a"))
    write_folder(tmp_path, package("new", "b"))
    with pytest.raises(Error, match=r"a\.bin was not written by"):
        write_folder(tmp_path, package("new", "a"))
    assert (tmp_path / "a.bin").read_bytes() == b"\0old"


def test_another_output_in_a_subfolder_stays(tmp_path):
    write_folder(tmp_path / "src", OLD)
    write_folder(tmp_path, package("old", "b"))
    write_folder(tmp_path, NEW)
    assert contents(tmp_path / "src") == OLD


@pytest.mark.parametrize("call", range(6))
def test_the_compile_after_a_kill_knows_the_binary_of_either_model(tmp_path, monkeypatch, call):
    def write_until_killed():
        disturb(monkeypatch, "replace", call, lambda: os.kill(os.getpid(), signal.SIGKILL))
        write_folder(tmp_path, package("new", "a"))

    write_folder(tmp_path, package("old", "a"))
    in_a_process(write_until_killed).join()
    write_folder(tmp_path, NEW)
    assert contents(tmp_path) == NEW


def test_a_package_with_a_version_1_manifest_is_replaced(tmp_path):
    """The manifest is as it was first written: never regenerate it."""
    first_line = "# .tvm-cmsis-files, generated by tvm-cmsis. Do not edit. Checksum cdffd214."
    (tmp_path / ".tvm-cmsis-files").write_text(f"{first_line}\r\na60c55d4 a.bin\r\n")
    (tmp_path / "a.bin").write_bytes(b"\0 old")
    write_folder(tmp_path, NEW)
    assert contents(tmp_path) == NEW


def test_a_folder_from_the_first_release_is_replaced(tmp_path):
    """These first lines are as version 0.1.0 wrote them: never regenerate them."""
    released = {
        "a.c": "/* a.c, generated by tvm-cmsis. Do not edit. Checksum 3f5dd4e5. */",
        "a.h": "/* a.h, generated by tvm-cmsis. Do not edit. Checksum 3f5dd4e5. */",
        "a_kernels.S": "/* a_kernels.S, generated by tvm-cmsis. Do not edit. Checksum 3f5dd4e5. */",
        "CMakeLists.txt": "# CMakeLists.txt, generated by tvm-cmsis. Do not edit. Checksum 3f5dd4e5.",
        "zephyr/module.yml": "# module.yml, generated by tvm-cmsis. Do not edit. Checksum 3f5dd4e5.",
    }
    for name, first_line in released.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{first_line}\nold\n")
    write_folder(tmp_path, NEW)
    assert contents(tmp_path) == NEW


def test_a_file_in_place_of_the_folder_is_named(folder):
    with pytest.raises(Error, match=r"cannot write to .*a\.c: Not a directory"):
        write_folder(folder / "a.c", NEW)
    assert contents(folder) == OLD


@pytest.mark.parametrize(
    "name", ["", "1st", "my-model", "a b", "../x", "_x", "é", "x\n", "String", "all", "x" * 65]
)
def test_unusable_names_are_refused(name):
    with pytest.raises(Error, match="the name"):
        check_name(name)
