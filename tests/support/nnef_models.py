"""Writes NNEF models from a few lines of text, and quantizes them as nnef_tools does."""

import re

import nnef
import numpy as np

HEADER = """version 1.0;
extension KHR_enable_fragment_definitions, KHR_enable_operator_expressions;
fragment relu6(input: tensor<scalar>) -> (output: tensor<scalar>) { output = clamp(input, 0.0, 6.0); }
"""
_LOWERED = sorted(
    {"relu6", "clamp", "prelu", "add_n", "batch_normalization", "separable_conv", "area_downsample"}
    | {"nearest_upsample", "nearest_downsample", "local_response_normalization", "l2_normalization"}
    | {"local_mean_normalization", "rms_pool", "moments", "copy_n"}
)


def write(folder, shape, body, variables=None, quantization="", header=HEADER):
    """The input is `x`, and every tensor whose name starts with `y` is an output."""
    folder.mkdir(parents=True, exist_ok=True)
    declarations = [f"x = external<scalar>(shape = {list(shape)});"]
    for name, values in (variables or {}).items():
        declarations.append(
            f"{name} = variable<scalar>(shape = {list(values.shape)}, label = 'data/{name}');"
        )
        (folder / "data").mkdir(exist_ok=True)
        with open(folder / "data" / f"{name}.dat", "wb") as file:
            nnef.write_tensor(file, values, quantized=values.dtype.kind != "f")
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\w*", body)))
    lines = [f"{header}graph net(x) -> ({outputs})", "{", *declarations, body, "}", ""]
    (folder / "graph.nnef").write_text("\n".join(lines))
    if quantization:
        (folder / "graph.quant").write_text(quantization)
    return folder


def interpret(folder, x):
    """The outputs of a float model, from Khronos's interpreter alone."""
    with nnef.Session(str(folder), lowered=_LOWERED) as session:
        return [np.array(output) for output in session(x)]


def random_weights(**shapes):
    random = np.random.default_rng(0)
    return {
        name: (random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
        for name, shape in shapes.items()
    }


def entry(name, scale, zero_point=0, bits=8, signed=True, symmetric=False):
    arguments = {
        "zero_point": zero_point,
        "scale": scale,
        "bits": bits,
        "signed": signed,
        "symmetric": symmetric,
    }
    text = ", ".join(f"{key} = {str(np.asarray(value).tolist()).lower()}" for key, value in arguments.items())
    return f'"{name}": zero_point_linear_quantize({text});\n'


def write_quantized(folder, shape, body, variables, signed=True):
    """Quantizes every tensor, except those named `float_...`, to its range on the returned input codes.

    Signed filters, named `w...`, get a scale for each filter, and biases, `b...`, a flat list of them.
    """
    x = np.random.default_rng(1).uniform(-1, 2, shape).astype(np.float32)
    assigned = " ".join(re.findall(r"^([^=\n]+)=", body, re.MULTILINE))
    names = [name for name in re.findall(r"\w+", assigned) if not name.startswith("float_")]
    probes = re.sub(r"\by", "_y", body + "".join(f"\nY{name} = copy({name});" for name in names)).replace(
        "\nY", "\ny"
    )
    tensors = dict(zip(names, interpret(write(folder, shape, probes, variables), x), strict=True))
    lines, codes = [], {}
    for name, values in {"x": x, **variables, **tensors}.items():
        if name.startswith("float_"):
            codes[name] = values
        elif name.startswith("b"):
            scales = np.linspace(1e-5, 2e-5, values.size)
            lines.append(entry(name, scales, [0] * values.size, bits=32))
            codes[name] = np.rint(values / scales).astype(np.int32)
        elif name.startswith("w") and signed:
            scales = np.abs(values).reshape(len(values), -1).max(axis=1) / 127
            lines.append(entry(name, scales, symmetric=True))
            codes[name] = np.rint(values.T / scales).T.astype(np.int8)
        else:
            low, high, first = min(values.min(), 0), max(values.max(), 0), -128 * signed
            scale = float(high - low) / 255
            zero_point = first + round(-low / scale)
            lines.append(entry(name, scale, zero_point, signed=signed))
            steps = np.clip(np.rint(values / scale) + zero_point, first, first + 255)
            codes[name] = steps.astype(np.int8 if signed else np.uint8)
    write(folder, shape, body, {name: codes[name] for name in variables}, "".join(lines))
    return codes["x"]
