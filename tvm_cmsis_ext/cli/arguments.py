"""The grammar of the command line. It imports nothing slow, so that --help is quick."""

import argparse
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.machine.cpu import DEFAULT_CPU, ISAS, SUFFIXES
from tvm_cmsis_ext.machine.presets import presets

_INPUT_ROWS = "have the run ask a function of yours for its input, a few rows at a time"
_LABELS = "each sample's class, as .npy, .npz, text or CSV: prints the accuracy"


class UsageError(Error):
    """The command line is malformed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.prog, metadata.version("tvm-cmsis-ext"))
        parser.exit()


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="tvm-cmsis", description="Compiles quantized neural networks for Arm Cortex-M.")
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        _add_model_options(subparser, is_compiled=name != "quantize")
        return subparser

    compiler = command("compile", "write a model as C and assembly")
    compiler.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write"
    )
    compiler.add_argument(
        "--self-test",
        action="store_true",
        help="add a function that checks and times the model on your board",
    )
    _add_code_options(compiler)
    _add_package_options(compiler)
    runner = command("run", "run a model on QEMU or the host, and show what it costs")
    _add_code_options(runner)
    _add_run_options(runner)
    inspector = command("inspect", "list a model's layers, why any is not offloaded, and its plans")
    _add_target_options(inspector.add_argument_group("plans").add_argument)
    add = command("fit", "estimate a model's time, RAM and flash on each preset part").add_argument
    add("--ms", type=_milliseconds, metavar="DEADLINE", help="the milliseconds that a run may take")
    _add_repeatable(add, "--part", "NAME|FILE.toml", str, "only this part")
    add(
        "--cores",
        type=int,
        choices=(1, 2),
        default=argparse.SUPPRESS,
        help="only on this many cores (on each number that a part has)",
    )
    add("--input-rows", action="store_true", help=_INPUT_ROWS)
    _add_quantize_options(command("quantize", "quantize a float model, and show what that cost"))
    return top


def _add_repeatable(add: Callable[..., object], flag: str, metavar: str, kind: Any, meaning: str) -> None:
    add(
        flag,
        type=kind,
        action="append",
        default=[],
        metavar=metavar,
        help=f"{meaning}; repeat it for several",
    )


def _add_model_options(command: argparse.ArgumentParser, is_compiled: bool) -> None:
    add = command.add_argument
    others = ", an NNEF folder or archive, or a saved Relay module" if is_compiled else ""
    add("model", type=Path, help=f"a .tflite, .onnx or .pt2 file{others}")
    _add_repeatable(
        add,
        "--input-shape",
        "[NAME=]1,96,96,3",
        _input_shape,
        "the shape of an input with a dynamic dimension",
    )
    _add_repeatable(
        add, "--state", "OUTPUT=INPUT", _pair, "feed an output to an input in the next run, in place"
    )
    _add_repeatable(
        add,
        "--fix",
        "INPUT=VALUE",
        _pair,
        "make an input a constant: a number, several with commas, or a .npy file",
    )
    if is_compiled:
        _add_repeatable(
            add, "--operators", "FILE.py", Path, "run this Python file, which registers custom operators"
        )
        add("--integer-io", action="store_true", help="drop the float conversions at the inputs and outputs")
        add("--channels-last", action="store_true", help="take and give NCHW images as NHWC")
        add(
            "--stream",
            type=int,
            metavar="HOP",
            help="take only this many new frames of the window in each run",
        )
        add("--stream-axis", type=int, metavar="AXIS", help="the input's axis of time (from its layout)")
    add("--json", action="store_true", help="print the result, or the error, as JSON")
    add("--traceback", action="store_true", help="show where an error came from")


def _add_part_options(add: Callable[..., object]) -> None:
    cpus = f"{', '.join(ISAS)}; also with +{', +'.join(SUFFIXES)}"
    add("--cpu", help=f"{cpus} (the part's, or {DEFAULT_CPU})")
    parts = f"{', '.join(presets())}, or tcm for no wait states"
    add("--part", metavar="NAME|FILE.toml", help=f"what to tune for: {parts} (a typical part of the CPU)")


def _add_target_options(add: Callable[..., object]) -> None:
    _add_part_options(add)
    add("--cores", type=int, choices=(1, 2), default=1, help="2 shares each layer with a second core (1)")
    add("--input-rows", action="store_true", help=_INPUT_ROWS)


def _add_code_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("code").add_argument
    _add_target_options(add)
    add("--name", default="model", help="the prefix of the files and of the C names (%(default)s)")
    add(
        "--kernels",
        choices=("generated", "cmsis-nn"),
        default="generated",
        help="whose kernels (%(default)s)",
    )
    add(
        "--ram",
        metavar="BYTES|min|BANKS",
        help="the RAM to fit into: 64k, stack included, or banks, as in dtcm=96k,axi=400k",
    )
    add("--flash", metavar="BYTES", help="the flash to fit into, constants and code together")
    add("--report", type=_page, metavar="FILE.html", help="write a page of cycles, arena and flash by layer")


def _add_run_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("data").add_argument
    add(
        "--input",
        type=Path,
        action="append",
        metavar="FILE",
        help="samples: .npy, .npz, raw .bin, .wav or a folder of .wav; one for all inputs, or one each",
    )
    add("--labels", type=Path, metavar="FILE", help=_LABELS)
    add(
        "--samples",
        type=int,
        metavar="N",
        help="how many seeded samples, without --input (1; 8 with --check, after a window of hops)",
    )
    add("--seed", type=int, default=0, help="the seed of those samples (%(default)s)")
    add("-o", "--output", type=Path, metavar="FILE", help="save the outputs as .npy, .npz or raw .bin")
    add("--check", action="store_true", help="compare with the format's own runtime, and fail if it differs")
    add("--measured", type=Path, metavar="LOG", help="what a self-test printed, to show beside the estimate")
    add("--clock", type=_megahertz, metavar="MHZ", help="also give the time at this clock (the part's)")
    _add_build_options(command.add_argument_group("build").add_argument)


def _add_package_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("package").add_argument
    formats = "folder", "library", "loadable", "arduino", "cmsis-pack"
    add("--format", choices=formats, default="folder", help="what to write (%(default)s)")
    add(
        "--package-version", default="1.0.0", metavar="X.Y.Z", help="for arduino and cmsis-pack (%(default)s)"
    )
    _add_build_options(command.add_argument_group("build, for library and loadable").add_argument)


def _add_build_options(add: Callable[..., object]) -> None:
    add(
        "--float-abi", choices=("soft", "softfp", "hard"), help="as -mfloat-abi (hard, if the CPU has an FPU)"
    )
    add("--cc", default="gcc", help="gcc, or a clang such as clang-19 (%(default)s)")
    add(
        "-O",
        dest="optimization",
        choices=("0", "1", "2", "3", "s"),
        default="2",
        help="the level (%(default)s)",
    )
    _add_repeatable(add, "--include", "DIR", Path, "CMSIS-NN's Include folder")
    _add_repeatable(add, "--link", "LIB.a", Path, "CMSIS-NN, built for this CPU")


def _add_quantize_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("quantizing").add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the .tflite or .onnx file to write")
    add(
        "--data",
        type=Path,
        action="append",
        required=True,
        metavar="FILE",
        help="typical inputs: .npy, .npz, .bin, .wav or a folder of .wav; one for all inputs, or one each",
    )
    add("--labels", type=Path, metavar="FILE", help=_LABELS)
    add("--activations", choices=("int8", "int16"), default="int8", help="their type (%(default)s)")
    add("--weights", choices=("int8", "int4"), default="int8", help="their type (%(default)s)")
    add("--float-io", action="store_true", help="keep the inputs and outputs in float")
    add(
        "--max-loss",
        type=float,
        metavar="POINTS",
        help="the fastest model that loses no more accuracy or, without labels, agreement",
    )
    _add_repeatable(add, "--keep", "NAME=int16|float", _pair, "the precision of a layer or a module")
    _add_part_options(add)
    add("--report", type=_page, metavar="FILE.html", help="write a page of the noise by layer")


def _input_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """An input's name, which may be empty, and its shape."""
    name, _, shape = text.rpartition("=")
    lengths = re.split(r"\s*[,x]\s*", shape.strip("()[], "))
    if not all(length.isdecimal() and int(length) for length in lengths):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1,96,96,3 or image=1,96,96,3")
    return name, tuple(map(int, lengths))


def _pair(text: str) -> tuple[str, str]:
    left, _, right = text.partition("=")
    if not (left and right):
        raise argparse.ArgumentTypeError(f"{text!r} needs something on each side of =")
    return left, right


def _page(text: str) -> Path:
    """Refuses `--report model.tflite`, where a word left out would have the report replace a model."""
    if (path := Path(text)).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--report takes the name of an .html file, not {path}")
    return path


def _milliseconds(text: str) -> float:
    number = re.fullmatch(r"(\d*\.?\d+) ?(ms)?", text.lower())
    if not number or not float(number[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time in milliseconds, such as 20")
    return float(number[1])


def _megahertz(text: str) -> float:
    number = re.fullmatch(r"(\d+\.?\d*) ?(m|mhz)?", text.lower())
    if not number or not 0 < float(number[1]) < 10_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a clock in MHz, such as 80")
    return float(number[1])
