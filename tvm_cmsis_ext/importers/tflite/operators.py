"""The one table of the TFLite operators, types and options that compile. Anything else is refused by name.

tests/importers/test_tflite_table.py compares every entry with the format's runtimes, so a new operator
needs a row here and a case in tests/support/tflite_cases.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tflite import ActivationFunctionType, Padding, TensorType

Signature = tuple[str, str]  # the types of the main operand and of the first output; "none" for a lack of it
ANY = None  # in place of an option's values: a number, or a list of them, that the conversion checks


class Computes(Enum):
    """How an operator computes on quantized tensors."""

    ON_REALS = auto()  # on what the codes stand for
    ON_CODES = auto()  # on the codes themselves, or with conversions of its own
    BY_TABLE = auto()  # as one of `tables.FUNCTIONS`, in int8 only
    IN_INT8 = auto()  # with conversions of its own, in int8 only
    NEVER = auto()


@dataclass(frozen=True)
class Entry:
    quantized: Computes
    signatures: tuple[Signature, ...]
    relax_only: tuple[Signature, ...]
    operand: int  # the position of the main one
    options: Mapping[str, Sequence[int] | None]  # named as in the schema; any other must have its default
    has_state: bool  # it changes those of its inputs that are variable tensors


OPERATORS: dict[str, Entry] = {}
REGISTERED = Entry(Computes.ON_CODES, (), (), 0, {}, False)  # stands for a custom operator of the user's


def _add(
    names: str, quantized: Computes, types: str, relax_only: str = "", operand: int = 0,
    has_state: bool = False, **options: Sequence[int] | None,
) -> None:  # fmt: skip
    """A type stands for both operand and output. `a,b>c,d` is each of a and b to each of c and d."""
    signatures = _signatures(f"{types} {relax_only}")
    entry = Entry(quantized, signatures, _signatures(relax_only), operand, options, has_state)
    OPERATORS.update(dict.fromkeys(names.split(), entry))


def _signatures(text: str) -> tuple[Signature, ...]:
    return tuple(
        (source, result)
        for sources, _, results in (word.partition(">") for word in text.split())
        for source in sources.split(",")
        for result in (results or source).split(",")
    )


# What may read or write complex64, which only an RFFT2D makes.
ON_COMPLEX = ("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")


def named(quantized: Computes) -> frozenset[str]:
    return frozenset(name for name, entry in OPERATORS.items() if entry.quantized is quantized)


_REALS, _CODES, _TABLE, _INT8, _NEVER = Computes

_USUAL = "float32,int8,int16"
_SIGNED = f"{_USUAL},int32,int64"
_NUMBERS = f"{_SIGNED},uint8"
_PLAIN = f"{_NUMBERS},uint32,bool"
_ALL = f"{_PLAIN},float16"

_Options = dict[str, Any]
_FLAG = (False, True)
_FUSED: _Options = {
    "fusedActivationFunction": tuple(
        getattr(ActivationFunctionType, name) for name in ("NONE", "RELU", "RELU_N1_TO_1", "RELU6")
    )
}
_SLIDING: _Options = {"padding": (Padding.SAME, Padding.VALID), "strideH": ANY, "strideW": ANY, **_FUSED}
_POOLING: _Options = {"filterHeight": ANY, "filterWidth": ANY, **_SLIDING}
_DILATED: _Options = {"dilationHFactor": ANY, "dilationWFactor": ANY, **_SLIDING}
_BIAS: _Options = {"quantizedBiasType": (TensorType.FLOAT32, TensorType.INT32, TensorType.INT64)}
_RESIZING: _Options = {"alignCorners": _FLAG, "halfPixelCenters": _FLAG}
_MASKS: _Options = dict.fromkeys(
    ("beginMask", "endMask", "ellipsisMask", "newAxisMask", "shrinkAxisMask"), ANY
)

# fmt: off
_add("CONV_2D", _REALS, _USUAL, **_DILATED, **_BIAS)
_add("DEPTHWISE_CONV_2D", _REALS, _USUAL, depthMultiplier=ANY, **_DILATED)
_add("TRANSPOSE_CONV", _REALS, _USUAL, operand=2, **_SLIDING, **_BIAS)
_add("FULLY_CONNECTED", _REALS, _USUAL, keepNumDims=_FLAG, asymmetricQuantizeInputs=_FLAG, **_FUSED, **_BIAS)
_add("BATCH_MATMUL", _REALS, _USUAL, adjX=_FLAG, adjY=_FLAG, asymmetricQuantizeInputs=_FLAG)
_add("AVERAGE_POOL_2D", _CODES, _USUAL, **_POOLING)
_add("MAX_POOL_2D", _CODES, f"{_USUAL},uint8", **_POOLING)
_add("L2_POOL_2D", _NEVER, "float32", **_POOLING)

_add("ADD SUB", _REALS, _SIGNED, potScaleInt16=_FLAG, **_FUSED)
_add("MUL", _REALS, f"{_SIGNED},uint32", **_FUSED)
_add("SQUARED_DIFFERENCE", _REALS, "float32", relax_only="int8,int16,int32")
_add("MINIMUM MAXIMUM", _CODES, _NUMBERS)
_add("ADD_N", _INT8, "float32,int32", relax_only="int8")
_add("POW", _NEVER, "float32")
_add("DIV", _INT8, "float32,int32", relax_only="int8", **_FUSED)
_add("FLOOR_DIV", _NEVER, f"{_USUAL},int32")
_add("FLOOR_MOD", _NEVER, _SIGNED)
_add("EQUAL", _INT8, "float32,int16,int32,int64,bool>bool", relax_only="int8>bool")
_add("NOT_EQUAL", _INT8, "float32,int32,int64,bool>bool", relax_only="int8>bool")
_add("GREATER LESS_EQUAL", _INT8, "float32,int32,int64>bool", relax_only="int8>bool")
_add("LESS GREATER_EQUAL", _INT8, "float32,int16,int32,int64>bool", relax_only="int8>bool")
_add("LOGICAL_AND LOGICAL_OR LOGICAL_NOT", _NEVER, "bool")
_add("SELECT SELECT_V2", _CODES, _PLAIN, operand=1)

_add("RELU LOGISTIC TANH PRELU", _REALS, _USUAL)
_add("RELU6", _CODES, f"{_USUAL},uint8")
_add("RELU_N1_TO_1 HARD_SWISH", _REALS, "float32,int8")
_add("RELU_0_TO_1", _REALS, "", relax_only="float32,int8")
_add("L2_NORMALIZATION", _REALS, "float32", relax_only="int8")
_add("LEAKY_RELU", _REALS, _USUAL, alpha=ANY)
_add("ABS", _REALS, "float32,int32", relax_only="int8,int16")
_add("SOFTMAX", _REALS, f"{_USUAL} int8>int16", beta=ANY)
_add("ELU EXP LOG SQRT SQUARE", _TABLE, "float32", relax_only="int8")
_add("RSQRT", _CODES, "float32", relax_only="int8,int16")
_add("GELU", _TABLE, "float32", relax_only="int8", approximate=_FLAG)
_add("NEG", _NEVER, _SIGNED)  # LiteRT negates codes whatever their quantization
_add("CEIL FLOOR ROUND SIN COS", _NEVER, "float32")
_add("LOG_SOFTMAX", _INT8, "float32", relax_only="int8")
_add("LOCAL_RESPONSE_NORMALIZATION", _NEVER, "float32", radius=ANY, bias=ANY, alpha=ANY, beta=ANY)

_add("MEAN", _REALS, _SIGNED, keepDims=_FLAG)
_add("SUM", _REALS, "float32,int32,int64", relax_only="int8,int16", keepDims=_FLAG)
_add("REDUCE_MAX REDUCE_MIN", _CODES, _NUMBERS, keepDims=_FLAG)
_add("REDUCE_PROD", _NEVER, "float32,int32,int64", keepDims=_FLAG)
_add("REDUCE_ALL REDUCE_ANY", _NEVER, "", relax_only="bool", keepDims=_FLAG)
_add("RFFT2D COMPLEX_ABS REAL IMAG", _NEVER, "", relax_only="float32")  # complex64 counts as float32
_add("CUMSUM", _INT8, "", relax_only="float32,int8", exclusive=_FLAG, reverse=_FLAG)
_add("TOPK_V2", _CODES, "", relax_only=f"{_USUAL},uint8,int32")
_add("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", _NEVER, "", relax_only="float32>int32")
_add("ARG_MAX ARG_MIN", _CODES, f"{_USUAL},uint8,int32,bool>int32,int64", outputType=ANY)

_add("QUANTIZE", _CODES, "float32,int8,uint8>int8,int16,uint8 int16>int8,int16 int8,int16>int32",
     relax_only="int32>int8,int16")
_add("DEQUANTIZE", _CODES, "int8,int16,uint8,float16>float32")
_add("CAST", _NEVER, f"{_PLAIN}>{_PLAIN} float16>float32", inDataType=ANY, outDataType=ANY)

_add("SHAPE", _CODES, f"{_ALL}>int32,int64", outType=ANY)
_add("BROADCAST_ARGS", _NEVER, "", relax_only="int32,int64")
_add("ZEROS_LIKE", _CODES, "float32,int8,int32,int64")
_add("FILL", _CODES, _ALL, operand=1)
_add("RESHAPE", _CODES, _ALL, newShape=ANY)
_add("SQUEEZE", _CODES, _ALL, squeezeDims=ANY)
_add("EXPAND_DIMS TRANSPOSE SLICE TILE BROADCAST_TO SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", _CODES, _ALL)
_add("STRIDED_SLICE", _CODES, _ALL, offset=_FLAG, **_MASKS)
_add("SPLIT", _CODES, _NUMBERS, operand=1, numSplits=ANY)
_add("SPLIT_V", _CODES, _NUMBERS, numSplits=ANY)
_add("CONCATENATION", _CODES, _PLAIN, relax_only="float16", axis=ANY)
_add("PACK", _CODES, f"{_NUMBERS},uint32", axis=ANY, valuesCount=ANY)
_add("UNPACK", _CODES, f"{_USUAL},uint8,int32,bool,float16", axis=ANY, num=ANY)
_add("GATHER", _CODES, f"{_NUMBERS},bool", axis=ANY)
_add("GATHER_ND", _CODES, "", relax_only=f"{_NUMBERS},bool")
_add("EMBEDDING_LOOKUP", _CODES, "", relax_only="float32,int8 int8>float32", operand=1)
_add("DYNAMIC_UPDATE_SLICE", _CODES, "", relax_only=f"{_SIGNED},bool")
_add("REVERSE_V2", _CODES, f"{_NUMBERS},bool,float16")
_add("PAD PADV2", _CODES, f"{_NUMBERS},bool")
_add("MIRROR_PAD", _CODES, _PLAIN, mode=(0, 1))
_add("DEPTH_TO_SPACE SPACE_TO_DEPTH", _CODES, _NUMBERS, blockSize=ANY)
_add("RESIZE_NEAREST_NEIGHBOR", _CODES, f"{_USUAL},uint8,int32", **_RESIZING)
_add("RESIZE_BILINEAR", _CODES, _USUAL, **_RESIZING)

_add("VAR_HANDLE", _CODES, "", relax_only="none>resource", container=ANY, sharedName=ANY)
_add("READ_VARIABLE", _CODES, "", relax_only=f"resource>{_PLAIN}")
_add("ASSIGN_VARIABLE", _CODES, "", relax_only=f"{_PLAIN}>none", operand=1)
_add("CALL_ONCE", _CODES, "", relax_only="none", initSubgraphIndex=ANY)
_add("WHILE", _CODES, "", relax_only=_PLAIN, condSubgraphIndex=ANY, bodySubgraphIndex=ANY)
_add("IF", _CODES, "", relax_only=f"bool>{_PLAIN}", thenSubgraphIndex=ANY, elseSubgraphIndex=ANY)
_add("UNIDIRECTIONAL_SEQUENCE_LSTM", _CODES, "", relax_only=_USUAL, has_state=True, timeMajor=_FLAG,
     cellClip=ANY, projClip=ANY, fusedActivationFunction=(ActivationFunctionType.TANH,),
     asymmetricQuantizeInputs=_FLAG)
_add("SVDF", _CODES, "", relax_only="float32,int8", has_state=True, rank=ANY, asymmetricQuantizeInputs=_FLAG,
     **_FUSED)
_add("'CIRCULAR_BUFFER'", _CODES, "", relax_only="int8")
_add("'BasicClassifier'", _NEVER, "", relax_only="int32>bool")
_add("'TFLM_DECODE'", _CODES, "", relax_only=f"uint8>{_SIGNED},bool")
_add("'TFLite_Detection_PostProcess'", _NEVER, "", relax_only="float32")

_add("'SignalWindow' 'SignalFftAutoScale' 'SignalFramer' 'SignalDelay' 'SignalStacker'", _CODES, "",
     relax_only="int16")
_add("'SignalRfft' 'SignalIrfft'", _CODES, "", relax_only="float32,int16,int32")
_add("'SignalOverlapAdd'", _CODES, "", relax_only="float32,int16")
_add("'SignalEnergy'", _CODES, "", relax_only="int16>uint32")
_add("'SignalFilterBank'", _CODES, "", relax_only="uint32>uint64")
_add("'SignalFilterBankSquareRoot'", _CODES, "", relax_only="uint64>uint32")
_add("'SignalFilterBankSpectralSubtraction' 'SignalPCAN'", _CODES, "", relax_only="uint32")
_add("'SignalFilterBankLog'", _CODES, "", relax_only="uint32>int16")
# fmt: on
