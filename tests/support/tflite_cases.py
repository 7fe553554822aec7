"""How to call each operator of the TFLite table, and the edge values to feed it.

A case is a generator of outputs. It gets a `Bench`, and the options that the table lists values for.
"""

import numpy as np
from signal_cases import SIGNAL_CASES
from tflite import TensorType
from tflite_encodings import ENCODINGS

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.testing import Network, recurrent

SAMPLES = 24
IMAGE = (1, 4, 6, 4)
LARGEST = float(np.finfo(np.float32).max)
TIES = (0, 0.5, 1.5, 2.5)
MODERATE = (*TIES, 0.1, 0.3, 1, 2, 3, 6)  # for sums, whose rounding depends on the order of their terms
FINITE = (*MODERATE, 1e-30, 0.49999997, 100, 256, 8388609)
EXTREME = (*FINITE, LARGEST, np.inf)
ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6")
PADDINGS = ("SAME", "VALID")
CASES = dict(SIGNAL_CASES)


def signed(magnitudes):
    return np.concatenate([-np.float32(magnitudes), np.float32(magnitudes)])


class Bench(Network):
    """A model that knows what to feed its inputs. `start` it anew for each case."""

    def __init__(self, constant=False):
        super().__init__()
        self.is_constant = constant  # operands are stored in the file, rather than fed
        self.quantized = False
        self.variables = [self.input((), "float32")]  # nothing reads it
        self.feeds = [np.zeros(SAMPLES, np.float32)]

    def start(self, name, dtype, result, quantized):
        self.rng = np.random.default_rng(0)
        self.name, self.dtype, self.result, self.quantized = name, dtype, result, quantized

    def tensor(self, sample, dtype, quantization=None):
        value = super().tensor(sample, dtype, quantization)
        if not self.quantized:
            self.graph.tensors[value.index].quantization = None
        return value

    def operand(self, shape=IMAGE, floats=EXTREME, dtype=None, quantization=None, keep=None):
        """An input. Its first samples are all its least, its greatest and its smallest value."""
        dtype = dtype or self.dtype
        if "float" in dtype:
            pool = signed(floats)
        elif dtype == "bool":
            pool = np.array([False, True])
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            small = [n for n in (-256, -7, -2, -1, 0, 1, 2, 3, 7, 256) if low <= n <= high]
            spread = self.rng.integers(low, high, 200 if self.quantized else 4, dtype).tolist()
            pool = np.array([low, low + 1, high - 1, high, *small] * 8 + spread, dtype)
        pool = pool[keep(pool.astype(np.float64))] if keep else pool
        with np.errstate(over="ignore"):
            feed = self.rng.choice(pool, (SAMPLES, *shape)).astype(dtype)
            feed[0], feed[1], feed[2] = pool.min(), pool.max(), pool[np.abs(pool * 1.0).argmin()]
        if self.is_constant:
            value = self.tensor(self.rng.uniform(-3, 3, shape), dtype, quantization)
            self._store(value, feed[-1])
            return value
        self.feeds.append(feed)
        self.variables.append(self.input(shape, dtype, quantization))
        return self.variables[-1]

    def apply(self, inputs, sample, like=None, **options):
        """The operator under test. Lists among `inputs` are constants. The output is quantized `like` one."""
        inputs = [self.integers(each) if isinstance(each, list | int) else each for each in inputs]
        output = self.tensor(np.asarray(sample), self.result, like and like.quantization)
        return self.operator(self.name, inputs, output, **options)

    def moved(self, x, sample, *integers, **options):
        return self.apply([x, *integers], sample, x, **options)

    def with_options(self, output, options):
        vars(self.graph.operators[-1].builtinOptions).update(options)
        return output


def case(names):
    def register(function):
        CASES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def without_overflow(net):
    """C leaves it undefined, for the runtimes too."""
    return (lambda v: abs(v) < 300) if net.dtype in ("int32", "int64", "uint32") else None


@case("CONV_2D DEPTHWISE_CONV_2D")
def convolution(net, padding=0, fusedActivationFunction=0, **options):
    x, form = net.operand(floats=MODERATE), (PADDINGS[padding],)
    activation = ACTIVATIONS[fusedActivationFunction]
    layer, count = (net.conv, 3) if net.name == "CONV_2D" else (net.depthwise, 2)
    stride, dilation = ((2, 3), 1) if padding else (1, (2, 3))
    yield net.with_options(layer(x, count, 2, stride, dilation, *form, activation=activation), options)


@case("TRANSPOSE_CONV")
def transposed_convolution(net, padding=0, fusedActivationFunction=0, **options):
    x, activation = net.operand((1, 2, 3, 2), MODERATE), ACTIVATIONS[fusedActivationFunction]
    yield net.with_options(net.transpose_conv(x, 2, 3, (2, 3), PADDINGS[padding], activation), options)


@case("FULLY_CONNECTED")
def dense(net, fusedActivationFunction=0, keepNumDims=False, **options):
    x, activation = net.operand((2, 3, 4), MODERATE), ACTIVATIONS[fusedActivationFunction]
    yield net.with_options(net.dense(x, 3, activation, flatten=not keepNumDims), options)


@case("BATCH_MATMUL")
def matrix_product(net, adjX=False, adjY=False, **options):
    x, y = net.operand((2, 3, 3), MODERATE), net.operand((3, 3), MODERATE)
    yield net.with_options(net.matmul(x, y, adjX, adjY), options)


@case("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D")
def pool(net, padding=0, **options):
    x = net.operand(floats=FINITE if net.name == "MAX_POOL_2D" else MODERATE)
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": 1, "strideW": 2, "padding": padding}
    yield net.moved(x, x.sample[:, 2 * padding :, ::2], **window, **options)


@case("ADD SUB MUL SQUARED_DIFFERENCE")
def arithmetic(net, **options):
    floats = FINITE if options.get("fusedActivationFunction") else EXTREME
    x, y = (net.operand(shape, floats, keep=without_overflow(net)) for shape in ((4, 6), (6,)))
    yield net.apply([x, y], x.sample * 3, **options)
    if not any(options.values()):
        yield net.apply([x, x], x.sample * 3)


@case("DIV FLOOR_DIV FLOOR_MOD")
def division(net, **options):
    """The runtimes stop at a divisor of zero. The least integer over -1 overflows."""
    floats = FINITE if options.get("fusedActivationFunction") else EXTREME
    if net.name == "DIV" and net.quantized:  # with these scales, TFLM's last shift stays within a word
        x = net.operand((8, 6), quantization=Quantization(2**-4, -9))
        y = net.operand((6,), quantization=Quantization(2**-6, 3), keep=lambda v: v != 3)
        yield net.operator("DIV", [x, y], net.tensor(x.sample, "int8", Quantization(2**-4, 5)), **options)
        return
    x = net.operand((8, 6), floats)
    y = net.operand((6,), floats, keep=lambda v: (v != 0) & ((v != -1) | ("float" in net.dtype)))
    yield net.apply([x, y], x.sample, **options)


@case("POW")
def power(net):
    is_float = "float" in net.dtype
    x = net.operand((4, 6), keep=None if is_float else lambda v: abs(v) < 8)
    y = net.operand((6,), keep=None if is_float else lambda v: (v >= 0) & (v < 8))
    yield net.apply([x, y], x.sample)


@case("MINIMUM MAXIMUM EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR")
def comparison(net):
    x = net.operand((4, 6))
    like = x if net.name.endswith("IMUM") else None
    yield net.apply([x, net.operand((6,), quantization=x.quantization)], x.sample, like)
    if net.dtype in ("float32", "bool"):
        yield net.apply([x, x], x.sample, like)
    if net.dtype == "int8" and not like:  # TFLM rounds to steps of 1/256, which merges some of these
        x, y = (net.operand((4, 6), quantization=Quantization(*each)) for each in ((2**-10, 1), (0.0031, -2)))
        yield from (net.apply([x, other], x.sample) for other in (y, net.stored(np.int8(2), [0.002])))


@case("ADD_N")
def sum_of_several(net):
    x = net.operand((4, 6), MODERATE, keep=without_overflow(net))
    y = net.operand((4, 6), MODERATE, quantization=x.quantization, keep=without_overflow(net))
    yield net.apply([x, y, x], x.sample * 2)


@case("CUMSUM")
def running_sums(net, **options):
    x = net.operand((2, 4, 3), FINITE)
    yield from (net.apply([x, axis], x.sample * 3, **options) for axis in (1, -1))


@case("REDUCE_ALL REDUCE_ANY")
def reduction_of_truths(net, keepDims):
    x = net.operand((2, 5, 2))
    yield net.apply([x, [0, -1]], x.sample.sum((0, 2), keepdims=keepDims), keepDims=keepDims)


@case("SELECT SELECT_V2")
def selection(net):
    x, y = net.operand((3, 3)), net.operand((3, 3))
    yield net.apply([net.operand((3,), dtype="bool"), x, y], x.sample)
    if net.dtype == "float32":
        yield net.apply([net.operand((3, 3), dtype="bool"), x, y], x.sample)
        yield net.apply([net.operand((3, 3), dtype="bool"), x, x], x.sample)
        yield net.apply([net.stored(np.array(True)), x, y], x.sample)


@case("ABS NEG SQUARE CEIL FLOOR ROUND SIN COS EXP ELU GELU LOGICAL_NOT ZEROS_LIKE RELU_N1_TO_1 RELU_0_TO_1")
def function(net, **options):
    x = net.operand((4, 6), keep=without_overflow(net))
    yield net.apply([x], x.sample, **options)


@case("LOG SQRT RSQRT")
def function_of_positives(net):
    if net.dtype == "float32":
        x = net.operand((4, 6))
    else:
        x = net.operand((4, 6), quantization=Quantization(2**-5, 0), keep=lambda v: v > 0)
    yield net.apply([x], x.sample)


@case("RELU RELU6 LOGISTIC TANH HARD_SWISH LEAKY_RELU")
def activation(net):
    yield net.unary(net.name, net.operand((4, 6)), **({"alpha": 0.3} if net.name == "LEAKY_RELU" else {}))


@case("PRELU")
def prelu(net):
    x, slopes = net.operand(), np.int8([-32, 0, 16, 96])
    stored = net.stored(slopes, [2**-6]) if x.quantization else net.constant(slopes * 2**-6)
    yield net.apply([x, stored], x.sample)


@case("SOFTMAX")
def softmax(net):
    x = net.operand((4, 6), FINITE)
    yield from (net.softmax(x, beta) for beta in (1.0, 0.5) if net.result == net.dtype)
    if net.result != net.dtype:
        yield net.operator(
            "SOFTMAX", [x], net.tensor(x.sample, "int16", Quantization(2**-16, -32768)), beta=1
        )


@case("LOG_SOFTMAX L2_NORMALIZATION")
def normalization(net):
    x = net.operand((4, 6), FINITE)
    fixed = Quantization(1 / 16, 127) if net.name == "LOG_SOFTMAX" else Quantization(1 / 128, 0)
    output = net.tensor(x.sample, net.dtype, x.quantization and fixed)
    yield net.operator(net.name, [x], output)


@case("LOCAL_RESPONSE_NORMALIZATION")
def local_response(net):
    x = net.operand(floats=MODERATE)
    yield net.apply([x], x.sample, radius=1, bias=1.5, alpha=0.3, beta=0.75)


@case("MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN")
def reduction(net, keepDims=False):
    is_extreme = net.name in ("REDUCE_MAX", "REDUCE_MIN")
    small = without_overflow(net) and (lambda v: abs(v) < 8)
    x = net.operand((2, 3, 2), EXTREME if is_extreme else MODERATE, keep=None if is_extreme else small)
    sample = x.sample.sum((0, 2), keepdims=keepDims)
    yield net.apply([x, [-1, 0, 2]], sample, x if is_extreme else None, keepDims=keepDims)


@case("ARG_MAX ARG_MIN")
def search(net):
    x = net.operand((40, 2))
    yield net.apply([x, [-1]], x.sample[:, 0], outputType={"int32": 2, "int64": 4}[net.result])


@case("TOPK_V2")
def top_k(net):
    x = net.operand((3, 40))
    for count in (1, 7, 40):
        outputs = net.like(x, x.sample[:, :count]), Network.tensor(net, x.sample[:, :count], "int32")
        net.operator(net.name, [x, net.integers(count)], *outputs)
        yield from outputs


@case("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5")
def suppression(net):
    """LiteRT takes equal scores in no particular order, and a box of no area again and again."""
    boxes, scores = net.operand((20, 4), (0, 1, 2, 3)), net.operand((20,))
    corners = net.feeds[-2]
    corners[..., 2:] += corners[..., 2:] == corners[..., :2]
    net.feeds[-1][:] = net.rng.permuted(np.tile(np.arange(20) / 8, (SAMPLES, 1)), axis=1)
    for most, overlap, least in ((5, 0.5, -1), (25, 0.25, 1)):
        outputs = [net.tensor(np.zeros(most), "int32"), net.tensor(np.zeros(()), "int32")]
        settings = [overlap, least]
        if net.name.endswith("V5"):
            outputs.insert(1, net.tensor(np.zeros(most), "float32"))
            settings.append(0)
        settings = [net.stored(np.array(each, np.float32)) for each in settings]
        net.operator(net.name, [boxes, scores, net.integers(most), *settings], *outputs)
        yield from outputs


@case("CAST")
def cast(net):
    """C leaves a float that its integer type cannot hold undefined."""
    if net.dtype == "float16":
        x = net.stored(signed(MODERATE).astype(np.float16))
        yield net.apply([x], x.sample)
        return
    fits = None
    if net.dtype == "float32" and "int" in net.result:
        limits = np.iinfo(net.result)
        fits = lambda v: (v >= limits.min) & (v <= limits.max)  # noqa: E731
    x = net.operand((4, 6), keep=fits)
    kinds = {"inDataType": net.dtype, "outDataType": net.result}
    yield net.apply([x], x.sample, **{key: getattr(TensorType, kind.upper()) for key, kind in kinds.items()})


@case("QUANTIZE DEQUANTIZE")
def conversion(net):
    if net.dtype == "float16":
        x = net.stored(signed((*MODERATE, 65504, np.inf)).astype(np.float16))
    else:
        wide = Quantization(2**-12, 3) if net.dtype == "int32" else None
        x = net.operand((4, 6), FINITE, quantization=wide, keep=lambda v: abs(v) < 2**20)
    steps = {"float32": None, "int16": Quantization(2**-10, 0), "int32": Quantization(2**-18, -5)}
    usual = Quantization(1.0 if net.dtype == "float32" else 2**-5, 3)
    yield net.convert(x, net.result, steps.get(net.result, usual))


@case("SHAPE")
def shape(net):
    yield net.apply([net.operand()], IMAGE, outType={"int32": 2, "int64": 4}[net.result])


@case("FILL")
def fill(net):
    x = net.operand(())
    yield net.apply([[2, 3], x], np.zeros((2, 3)), x)


# Each takes an image: its result in numpy, its constant operands, and its options.
MOVES = {
    "RESHAPE": (lambda x: x.reshape(8, 12), [[-1, 12]], {"newShape": [-1, 12]}),
    "SQUEEZE": (lambda x: x[0], [], {"squeezeDims": [-4]}),
    "EXPAND_DIMS": (lambda x: x[..., None], [-1], {}),
    "TRANSPOSE": (lambda x: x.transpose(3, 1, 0, 2), [[3, 1, 0, 2]], {}),
    "SLICE": (lambda x: x[:, 2:, 1:3], [[0, 2, 1, 0], [1, -1, 2, 4]], {}),
    "TILE": (lambda x: np.tile(x, (2, 1, 1, 2)), [[2, 1, 1, 2]], {}),
    "BROADCAST_TO": (lambda x: np.tile(x, (2, 1, 1, 1)), [[2, 4, 6, 4]], {}),
    "REVERSE_V2": (lambda x: x, [[2]], {}),
    "GATHER": (lambda x: x[:, :, :3], [[5, 0, 5]], {"axis": -2}),
    "PAD": (lambda x: np.zeros((1, 7, 7, 4)), [[[0, 0], [1, 2], [0, 1], [0, 0]]], {}),
    "MIRROR_PAD": (lambda x: np.zeros((1, 7, 7, 4)), [[[0, 0], [1, 2], [0, 1], [0, 0]]], {}),
    "DEPTH_TO_SPACE": (lambda x: x.reshape(1, 8, 12, 1), [], {"blockSize": 2}),
    "SPACE_TO_DEPTH": (lambda x: x.reshape(1, 2, 3, 16), [], {"blockSize": 2}),
    "SPACE_TO_BATCH_ND": (lambda x: x.reshape(6, 2, 2, 4), [[2, 3], [[0, 0], [0, 0]]], {}),
}


@case(" ".join(MOVES))
def move(net, **options):
    x, (result, integers, fixed) = net.operand(), MOVES[net.name]
    yield net.moved(x, result(x.sample), *integers, **fixed, **options)


def indices(net, shape, length):
    return net.operand(shape, dtype="int32", keep=lambda v: (v >= 0) & (v < length))


@case("GATHER_ND")
def gather_by_places(net):
    x = net.operand((3, 4, 2))
    yield net.moved(x, x.sample[:1, :3], [[[2, 3], [0, 1], [2, 3]]])
    yield net.moved(x, x.sample[0], indices(net, (4, 2), 3))


@case("EMBEDDING_LOOKUP")
def embedding(net):
    table = net.operand((4, 2, 3), quantization=Quantization(0.125, 0) if net.dtype == "int8" else None)
    yield net.apply(
        [indices(net, (5,), 4), table], np.zeros((5, 2, 3)), table if net.result == "int8" else None
    )


@case("'BasicClassifier'")
def classifier(net):
    operands = [net.operand((4,)), indices(net, (3,), 4), net.operand((3,))]
    outputs = [net.tensor(np.zeros(3), dtype) for dtype in ("bool", "int32")]
    net.custom("BasicClassifier", operands, *outputs)
    yield from outputs


@case("DYNAMIC_UPDATE_SLICE")
def update(net):
    x = net.operand((4, 5, 3))
    part = net.operand((2, 3, 3), quantization=x.quantization)
    yield net.moved(x, x.sample, part, net.operand((3,), dtype="int32"))


@case("BROADCAST_ARGS")
def broadcast_shapes(net):
    yield net.apply([net.stored(np.array(shape, net.dtype)) for shape in ((3, 1, 5), (4, 1))], np.zeros(3))


@case("BATCH_TO_SPACE_ND")
def batch_to_space(net):
    yield net.moved(net.operand((4, 2, 3, 2)), np.zeros((1, 3, 4, 2)), [2, 2], [[0, 1], [2, 0]])


@case("PADV2")
def pad_with_value(net):
    x = net.operand((2, 3))
    value = net.constant(-np.inf if net.dtype == "float32" else 1, x.quantization)
    yield net.moved(x, np.zeros((5, 4)), [[1, 2], [0, 1]], value)


@case("STRIDED_SLICE")
def strided_slice(net, offset=False):
    x = net.operand((4, 8))
    if offset:
        yield net.moved(x, x.sample[:2, 5:], [1, -3], [2, 3], [1, 1], beginMask=1, offset=True)
        return
    yield net.moved(x, x.sample[-1, ::-3], [-1, 0], [0, 0], [1, -3], beginMask=2, endMask=2, shrinkAxisMask=1)
    if net.dtype == "int8":
        yield net.moved(
            x, x.sample[:, None, 1:3], [0, 0, 1], [0, 0, 3], [1] * 3, ellipsisMask=1, newAxisMask=2
        )


@case("SPLIT SPLIT_V UNPACK")
def division_into_parts(net):
    x = net.operand((3, 2))
    inputs, parts, options = {
        "SPLIT": ([net.integers(-1), x], np.split(x.sample, 2, 1), {"numSplits": 2}),
        "SPLIT_V": ([x, net.integers([1, -1]), net.integers(0)], np.split(x.sample, [1]), {"numSplits": 2}),
        "UNPACK": ([x], x.sample.T, {"num": 2, "axis": -1}),
    }[net.name]
    outputs = [net.like(x, part) for part in parts]
    net.operator(net.name, inputs, *outputs, **options)
    yield from outputs


@case("CONCATENATION PACK")
def join(net):
    x = net.operand((2, 3))
    parts = [x, net.operand((2, 3), quantization=x.quantization), x]
    if net.name == "PACK":
        yield net.apply(parts, np.zeros((2, 3, 3)), x, axis=-1, valuesCount=3)
    else:
        yield net.apply(parts, np.zeros((2, 9)), x, axis=-1)


@case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def resize(net, **options):
    is_bilinear = net.name == "RESIZE_BILINEAR"
    x = net.operand((1, 3, 14, 2), MODERATE if is_bilinear else EXTREME)
    if is_bilinear and all(options.values()):  # the runtimes refuse both together
        options = {}
    yield from (net.resize(net.name, x, size, **options) for size in ((7, 46), (1, 4)))


@case("VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE")
def delay(net):
    """Each run gives the input of the run before."""
    dtype = next((each for each in (net.dtype, net.result) if each not in ("none", "resource")), "int8")
    x = net.operand((2, 3), dtype=dtype)
    name = f"variable {x.index}"
    if net.name == "CALL_ONCE":
        with net.subgraph() as start:
            net.operator("ASSIGN_VARIABLE", [net.variable(name), net.stored(np.int8([[1, 2, 3], [4, 5, 6]]))])
        net.operator("CALL_ONCE", [], initSubgraphIndex=start)
    handle = net.variable(name)
    yield net.operator("READ_VARIABLE", [handle], net.like(x, x.sample))
    net.operator("ASSIGN_VARIABLE", [handle, x])


@case("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(net, timeMajor, **options):
    output = recurrent.lstm(net, net.operand((2, 3, 5), MODERATE), 7, timeMajor, cell_clip=1.5)
    yield net.with_options(output, {"projClip": 1.0, **options})


@case("SVDF")
def svdf(net, **options):
    x = net.operand((2, 6), MODERATE)
    for memory in ("int8", "int16")[: 1 + (net.dtype == "int8")]:
        yield net.with_options(recurrent.svdf(net, x, 3, 5, rank=2, memory=memory), options)


@case("'CIRCULAR_BUFFER'")
def circular_buffer(net):
    x = net.operand((1, 1, 2, 3))
    for slots, options in ((4, {"cycles_max": 1}), (5, {})):
        window = net.like(x, x.sample.repeat(slots, axis=1))
        net.graph.tensors[window.index].isVariable = True
        yield net.custom("CIRCULAR_BUFFER", [x], window, **options)


@case("WHILE")
def swaps(net):
    """Three times, the two values change places."""
    x, y = net.operand((2, 3)), net.operand((2, 3))
    yield from recurrent.counted_loop(net, 3, [x, y], lambda _, first, second: [second, first])


@case("IF")
def constant_branch(net):
    x, y = (net.operand((2, 3), dtype=net.result) for _ in range(2))
    branches = {}
    for position, option in enumerate(("thenSubgraphIndex", "elseSubgraphIndex")):
        with net.subgraph() as branches[option]:
            chosen = [net.input(x.shape, x.dtype) for _ in range(2)][position]
            net.graph.outputs = [net.reshape(chosen, (3, 2)).index]
    for condition in (True, False):
        yield net.apply([net.stored(np.array([condition])), x, y], x.sample.T, x, **branches)


@case("'TFLM_DECODE'")
def decoding(net):
    for encode in ENCODINGS[net.result]:
        stream, ancillary = (
            net.stored(np.frombuffer(each, np.uint8)) for each in encode(net.rng, net.result)
        )
        values = net.tensor(np.zeros((3, 8)), net.result)
        if net.result == "int8":
            channels = net.graph.tensors[values.index].quantization
            channels.scale, channels.zeroPoint = np.float32([1, 2, 3]), np.int64([-5, 0, 9])
        net.custom("TFLM_DECODE", [stream, ancillary], values)
        yield net.operator("RESHAPE", [values, net.integers([24])], net.tensor(np.zeros(24), net.result))


def detector(net, encodings, scores, most=5, **options):
    """Its anchors overlap by a half or a third, so that overlaps tie with usual thresholds."""
    boxes, classes = scores.shape[1:]
    places = np.arange(boxes)
    anchors = np.stack([places // 8 * 0.1, places % 8 * 0.1, 0.2 + 0 * places, 0.3 + 0 * places], axis=1)
    outputs = [net.tensor(np.zeros(shape), "float32") for shape in ((1, most, 4), (1, most), (1, most), (1,))]
    usual = {"max_detections": most, "max_classes_per_detection": 1, "num_classes": classes - 1}
    usual |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.5}
    usual |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    inputs = [encodings, scores, net.stored(np.float32(anchors))]
    net.custom("TFLite_Detection_PostProcess", inputs, *outputs, **usual | options)
    return outputs


@case("RFFT2D COMPLEX_ABS REAL IMAG")
def spectrum(net):
    def added(name, shape, dtype, x, *integers):
        return net.operator(name, [x, *map(net.integers, integers)], net.tensor(np.zeros(shape), dtype))

    for height, width in ((1, 16), (4, 8)) if net.name == "RFFT2D" else [(1, 4)]:
        shape = 2, height, width // 2 + 1
        bins = added("RFFT2D", shape, "complex64", net.operand((2, 3, 10), (0, 0.1, 0.5, 1)), [height, width])
        bins = added("TRANSPOSE", shape[::-1], "complex64", bins, [2, 1, 0])
        bins = added("RESHAPE", shape, "complex64", bins, [2, height, -1])
        for name in ("REAL", "IMAG") if net.name == "RFFT2D" else [net.name]:
            yield added(name, shape, "float32", bins)


@case("'TFLite_Detection_PostProcess'")
def detection(net):
    encodings, scores = net.operand((1, 24, 5), (0, 0, 0, 0.1, 2)), net.operand((1, 24, 4), MODERATE)
    yield from detector(net, encodings, scores, most=20)
    yield from detector(net, encodings, scores, num_classes=4, nms_score_threshold=-1.0)
    yield from detector(net, encodings, scores, most=7, use_regular_nms=True, detections_per_class=3)
