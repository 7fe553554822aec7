"""A user's own operators, by their meaning and by a C function, through every interface."""

import json
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tvm_cmsis_ext import Error, Toolchain, api, custom_operator
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.cli.entry import main
from tvm_cmsis_ext.testing import Network, assert_outputs

pytestmark = pytest.mark.relax
EXAMPLES = Path(__file__).parents[2] / "examples" / "operators"
MEDIAPIPE = EXAMPLES / "transpose_conv_bias.py"
SAME, VALID = 1, 2
NEGATE = """void negate(const int8_t *x, int8_t *y, void *scratch, int32_t count, float gain) {
    volatile int8_t copy[%d];
    for (int i = 0; i < count; i++) copy[i] = x[i], y[i] = (int8_t)(gain * ~copy[i]);
}"""


def saved(tmp_path, contents):
    (path := tmp_path / "model.tflite").write_bytes(contents)
    return path


def mediapipe_model(tmp_path, kernel, strides, padding, size):
    net = Network(dtype="float32")
    weights, bias = (net.stored(net.rng.normal(size=shape).astype("f4")) for shape in ((3, *kernel, 4), 3))
    operands, result = (
        [net.input((1, 6, 8, 4)), weights, bias],
        net.tensor(np.zeros((1, *size, 3)), "float32"),
    )
    net.custom("Convolution2DTransposeBias", operands, result)
    net.graph.operators[-1].customOptions = np.frombuffer(struct.pack("<3i", padding, *strides[::-1]), "u1")
    return saved(tmp_path, net.build(result))


@pytest.mark.parametrize(
    "geometry",
    [((2, 2), (2, 2), SAME, (12, 16)), ((3, 4), (2, 3), VALID, (13, 25)), ((3, 4), (2, 2), SAME, (12, 16))],
)
def test_mediapipes_operator_gives_what_xnnpack_gives(tmp_path, geometry):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    path, image = mediapipe_model(tmp_path, *geometry), np.random.default_rng(0).random((1, 6, 8, 4), "f4")
    runtime = litert.Interpreter(str(path))  # its default delegate knows the operator
    runtime.allocate_tensors()
    runtime.set_tensor(runtime.get_input_details()[0]["index"], image)
    runtime.invoke()
    expected = runtime.get_tensor(runtime.get_output_details()[0]["index"])
    run = assert_outputs(path, [image], [expected], tolerance=1e-5, operators=MEDIAPIPE, check=True)
    assert run.check.passed and "your operators' references" in run.check.reference
    assert all(entry.kernel.name != "tvm_fallback" for entry in run.program.schedule)


def test_the_commands_load_a_file_and_name_the_option_without_it(tmp_path, capsys):
    path = str(mediapipe_model(tmp_path, (2, 2), (2, 2), SAME, (12, 16)))
    assert main(["inspect", path]) == 1
    assert re.search(r"'Convolution2DTransposeBias': a custom operator.*--operators", capsys.readouterr().err)
    assert main(["inspect", path, "--operators", str(MEDIAPIPE), "--json"]) == 0
    assert all(layer["offloaded"] for layer in json.loads(capsys.readouterr().out)["layers"])


def test_a_meaning_on_codes_becomes_an_integer_layer(tmp_path):
    from tvm.relax import op

    net = Network()
    y = net.dense(net.input((2, 12)), 5)
    builtin = net.build(y)
    x, weights, bias = (type(y)(index, None, "", None) for index in net.graph.operators.pop().inputs)
    net.custom("Dense", [x, weights, bias], y)

    @custom_operator("Dense")
    def dense(node):
        x, weights, bias = node.reals
        return op.add(op.matmul(x, op.permute_dims(weights)), bias)

    codes = [net.rng.integers(-128, 128, (3, 2, 12), "int8")]
    run = assert_outputs(saved(tmp_path, net.build(y)), codes, interpret(builtin, codes), operators=[dense])
    assert [type(layer).__name__ for layer in run.program.graph.layers] == ["FullyConnected"]


def negating_model(tmp_path):
    net = Network()
    x = net.dense(net.input((1, 12)), 8)
    y = net.custom("Negate", [x], net.tensor(x.sample, x.dtype, x.quantization), count=8)
    return saved(tmp_path, net.build(net.dense(y, 3)))


def negation(reference=lambda node: ~node.inputs[0], function="negate", **changes):
    @custom_operator("Negate", reference)
    def negate(node):
        given = {"source": NEGATE % 8, "arguments": [node.options["count"], 1.0], "stack_bytes": 64} | changes
        return node.call(function, [(node.shape(), "int8")], **given)

    return negate


def test_a_c_function_is_run_profiled_and_checked(tmp_path):
    path = negating_model(tmp_path)
    run = api.run(path, "cortex-m4", operators=negation(), check=True)
    assert run.check.passed
    assert run.program.schedule[1].kernel.name == "user_negate" and run.profile.layers[1].cycles > 8
    wrong = api.run(path, "host", operators=negation(lambda node: node.inputs[0]), check=True)
    assert not wrong.check.passed
    with pytest.raises(Error, match="no runtime knows 'Negate', so its registration needs a reference"):
        api.run(path, "host", operators=negation(None), check=True)


def test_its_sizes_count_in_the_budgets_and_a_run_holds_it_to_its_stack(tmp_path):
    path = negating_model(tmp_path)
    small, large = (
        api.compile(path, "cortex-m4", operators=negation(stack_bytes=n, scratch_bytes=n, flash_bytes=n))
        for n in (4000, 8000)
    )
    for size in ("stack_bytes", "arena_bytes", "flash_bytes"):
        assert getattr(large, size) - getattr(small, size) == 4000
    with pytest.raises(Error, match="more than the header would promise: raise the stack_bytes of negate"):
        api.run(path, "cortex-m4", operators=negation(source=NEGATE % 3000), profile=False)


def test_a_function_without_a_source_comes_from_a_library(tmp_path):
    path, outside = negating_model(tmp_path), negation(source="", flash_bytes=100)
    with pytest.raises(Error, match=r"needs the code of negate.*--link"):
        api.run(path, "host", operators=outside)
    command = ["cc", "-c", "-include", "stdint.h", "-xc", "-", "-o", library := tmp_path / "negate.o"]
    subprocess.run(command, input=NEGATE % 8, text=True, check=True)
    run = api.run(path, "host", operators=outside, toolchain=Toolchain(libraries=(library,)), check=True)
    assert run.check.passed


def test_a_package_carries_a_function_or_names_what_it_cannot(tmp_path):
    def package(format, **registration):
        model = negating_model(tmp_path)
        return api.compile(model, "cortex-m4", format=format, operators=negation(**registration)).package

    assert "void negate(" in package("arduino")["src/model.c"] and "model.bin" in package("loadable")
    assert "libmodel.a" in package("library", source="", flash_bytes=100)
    assert "examples/SelfTest/SelfTest.ino" not in package("arduino", source="", flash_bytes=100)
    for source, cause in [
        ("", "lacks negate"),
        (NEGATE.replace("volatile", "static volatile") % 8, "no variables of its own, and this one has copy"),
        (
            NEGATE.replace("volatile", '__asm("ldr r3, =model_run" ::: "r3"); volatile') % 8,
            "absolute address",
        ),
    ]:
        with pytest.raises(Error, match=cause):
            package("loadable", source=source, flash_bytes=100)


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        (negation(function="a b"), "identifier of C"),
        (negation(arguments=["8); exit(0"]), "Each argument is a float or an integer"),
        (negation(source=""), "without a source has `flash_bytes`"),
        (
            custom_operator("Negate")(lambda node: node.options["size"]),
            r"operators.py, line \d+: KeyError: 'size'",
        ),
        (custom_operator("Negate")(lambda node: None), "returns 0 results, but the operator has 1"),
        (custom_operator("Negate")(lambda node: node.inputs[0].astype("int16")), "but its output is int8"),
        ([negation(), negation()], "'Negate' is registered twice"),
        ("missing.py", "missing.py does not exist"),
        ("x = 1", "defines no operator"),
        ("\nimport nothing", "mine.py, line 2: ModuleNotFoundError"),
    ],
)
def test_a_faulty_registration_is_named(tmp_path, operators, message):
    if isinstance(operators, str) and not operators.endswith(".py"):
        (tmp_path / "mine.py").write_text(operators)
        operators = tmp_path / "mine.py"
    with pytest.raises(Error, match=message):
        api.inspect(negating_model(tmp_path), operators=operators)


def test_an_onnx_operator_in_c_runs_and_is_checked_between_standard_ones(tmp_path):
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "com.example": 1]>
        smoothing (float[3, 20] x) => (float[3, 16] y) {
            size = Abs(x)
            middle = com.example.Median<width = 5>(size)
            y = Sqrt(middle)
        }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(Error, match=r"com.example::Median: a custom operator.*--operators"):
        api.inspect(path)
    x = np.random.default_rng(0).normal(size=(3, 20)).astype("f4")
    expected = np.sqrt(np.float32([[np.median(abs(row[at : at + 5])) for at in range(16)] for row in x]))
    run = assert_outputs(
        path, [x], [expected], "cortex-m4", 1e-6, operators=EXAMPLES / "median.py", check=True
    )
    assert run.check.passed
