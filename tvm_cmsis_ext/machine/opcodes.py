"""The table of Thumb, floating-point and Helium opcodes: what each reads and writes, and how it is timed."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache


class Kind(Enum):
    """The classes of instruction that some core times differently."""

    __hash__ = object.__hash__  # Enum's own is slow, and a pipeline looks every instruction's kind up

    MOVE = auto()
    ARITHMETIC = auto()
    SHIFT = auto()  # or arithmetic on a shifted operand
    EXTEND = auto()
    PACKED = auto()  # on halves or bytes
    BIT_FIELD = auto()
    SATURATE = auto()
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()
    LONG_MULTIPLY = auto()
    DIVIDE = auto()
    LOAD = auto()
    NARROW_LOAD = auto()
    STORE = auto()
    PAIR_ACCESS = auto()
    LIST_ACCESS = auto()
    IF_THEN = auto()
    BRANCH = auto()
    LOOP_END = auto()

    FLOAT_MOVE = auto()
    FLOAT = auto()
    FLOAT_MULTIPLY_ADD = auto()
    FLOAT_DIVIDE = auto()
    FLOAT_ACCESS = auto()

    PREDICATE = auto()
    VECTOR_LOAD = auto()
    INTERLEAVING_LOAD = auto()
    VECTOR_STORE = auto()
    GATHER = auto()  # or a scatter
    VECTOR_MOVE = auto()  # between lanes and core registers
    VECTOR_INTEGER = auto()
    VECTOR_ROUND = auto()
    VECTOR_NARROW = auto()
    VECTOR_FLOAT = auto()
    VECTOR_FLOAT_ADD = auto()
    VECTOR_FLOAT_MULTIPLY = auto()
    VECTOR_FUSED = auto()  # a float multiply-add
    VECTOR_MULTIPLY = auto()


class Memory(Enum):
    READS = auto()
    WRITES = auto()


@dataclass(frozen=True)
class Opcode:
    kind: Kind  # a Helium opcode on scalar operands is a floating-point instruction
    results: int = 1  # how many of the leading operands it writes
    keeps: bool = False  # it reads them too: it accumulates, or writes only a part
    is_binary: bool = False  # given two operands, it takes the first as a source too
    adds_last: bool = False  # its last operand is an addend, which a core may need later than the factors
    memory: Memory | None = None
    sets_flags: bool = False
    reads_flags: bool = False
    is_barrier: bool = False  # it changes what runs next, or under which predicate
    governs: int = 0  # the instructions after it that it predicates
    narrow_form: bool = False  # it has a 16-bit encoding, for operands that fit one
    setter_is_narrow: bool = False  # only its flag-setting form has one


def _rows(names: str, kind: Kind, **facts: object) -> dict[str, Opcode]:
    return dict.fromkeys(names.split(), Opcode(kind, **facts))  # type: ignore[arg-type]


def _spelled(stems: str, endings: str) -> str:
    return " ".join(stem + ending.strip("-") for stem in stems.split() for ending in endings.split())


_LOAD, _STORE = {"memory": Memory.READS}, {"memory": Memory.WRITES, "results": 0}
_CONTROL = {"results": 0, "is_barrier": True}

# These take an `s` to set the flags.
_FLAG_OPTIONAL = {
    **_rows("mov", Kind.MOVE, narrow_form=True),
    **_rows("mvn neg", Kind.ARITHMETIC, setter_is_narrow=True),
    **_rows("add sub and orr eor bic rsb", Kind.ARITHMETIC, is_binary=True, setter_is_narrow=True),
    **_rows("orn", Kind.ARITHMETIC, is_binary=True),
    **_rows("adc sbc", Kind.ARITHMETIC, is_binary=True, reads_flags=True, setter_is_narrow=True),
    **_rows("lsl lsr asr ror", Kind.SHIFT, is_binary=True, setter_is_narrow=True),
    **_rows("rrx", Kind.SHIFT, reads_flags=True),
    **_rows("mul", Kind.MULTIPLY, is_binary=True, setter_is_narrow=True),
}

_SCALAR = {
    **_rows("movw adr mrs", Kind.MOVE),
    **_rows("movt", Kind.MOVE, keeps=True),
    **_rows("nop", Kind.MOVE, results=0, narrow_form=True),
    **_rows("addw subw clz", Kind.ARITHMETIC),
    **_rows("cmp cmn tst", Kind.ARITHMETIC, results=0, sets_flags=True, narrow_form=True),
    **_rows("teq", Kind.ARITHMETIC, results=0, sets_flags=True),
    **_rows("csel csinc csinv csneg cset csetm cinc cinv cneg", Kind.ARITHMETIC, reads_flags=True),
    **_rows("asrl lsll lsrl sqshll uqshll srshrl urshrl sqrshrl uqrshll", Kind.SHIFT, results=2, keeps=True),
    **_rows("sqshl uqshl srshr urshr sqrshr uqrshl", Kind.SHIFT, keeps=True),
    **_rows("sxtb sxth uxtb uxth rev rev16 revsh", Kind.EXTEND, narrow_form=True),
    **_rows("sxtb16 uxtb16 rbit", Kind.EXTEND),
    **_rows(_spelled("s u", "add16 sub16 add8 sub8 asx sax"), Kind.PACKED, sets_flags=True),
    **_rows(_spelled("sh uh", "add16 sub16 add8 sub8 asx sax") + " usad8 usada8", Kind.PACKED),
    **_rows("sel", Kind.PACKED, reads_flags=True),
    **_rows(_spelled("s u", "xtab xtah xtab16 bfx") + " pkhbt pkhtb", Kind.BIT_FIELD),
    **_rows("bfi bfc", Kind.BIT_FIELD, keeps=True),
    **_rows("ssat usat ssat16 usat16 qadd qsub qdadd qdsub", Kind.SATURATE),
    **_rows(_spelled("q uq", "add16 sub16 add8 sub8 asx sax"), Kind.SATURATE),
    **_rows(_spelled("smul", "bb bt tb tt wb wt") + " smuad smuadx smusd smusdx smmul smmulr", Kind.MULTIPLY),
    **_rows(_spelled("smla", "bb bt tb tt wb wt d dx"), Kind.MULTIPLY_ADD, adds_last=True),
    **_rows("mla mls smlsd smlsdx smmla smmlar smmls smmlsr", Kind.MULTIPLY_ADD, adds_last=True),
    **_rows("smull umull", Kind.LONG_MULTIPLY, results=2),
    **_rows(_spelled("smlal", "- bb bt tb tt d dx"), Kind.LONG_MULTIPLY, results=2, keeps=True),
    **_rows("umlal umaal smlsld smlsldx", Kind.LONG_MULTIPLY, results=2, keeps=True),
    **_rows("sdiv udiv", Kind.DIVIDE, is_binary=True),
    **_rows("ldr", Kind.LOAD, **_LOAD, narrow_form=True),
    **_rows("ldrb ldrh ldrsb ldrsh", Kind.NARROW_LOAD, **_LOAD, narrow_form=True),
    **_rows("str strb strh", Kind.STORE, **_STORE, narrow_form=True),
    **_rows("ldrd", Kind.PAIR_ACCESS, **_LOAD, results=2),
    **_rows("strd", Kind.PAIR_ACCESS, **_STORE),
    **_rows("ldm ldmia pop", Kind.LIST_ACCESS, **_LOAD, narrow_form=True),
    **_rows("stm stmia push", Kind.LIST_ACCESS, **_STORE, narrow_form=True),
    **_rows("ldmdb vldmia vldmdb vldm vpop", Kind.LIST_ACCESS, **_LOAD),
    **_rows("stmdb vstmia vstmdb vstm vpush", Kind.LIST_ACCESS, **_STORE),
    **_rows("b bx blx cbz cbnz", Kind.BRANCH, **_CONTROL, narrow_form=True),
    **_rows("bl tbb tbh wls wlstp", Kind.BRANCH, **_CONTROL),
    **_rows("dls dlstp lctp msr dsb isb dmb bkpt vmsr vmrs", Kind.MOVE, **_CONTROL),
    **_rows("le letp", Kind.LOOP_END, **_CONTROL),
    **_rows("vldr", Kind.FLOAT_ACCESS, **_LOAD),
    **_rows("vstr", Kind.FLOAT_ACCESS, **_STORE),
    **_rows("vdiv vsqrt", Kind.FLOAT_DIVIDE),
    **_rows("vnmul vcvtr vrintr vmovx", Kind.FLOAT),
    **_rows("vins", Kind.FLOAT_MOVE, keeps=True),
    **_rows("vcmpe", Kind.FLOAT_MOVE, **_CONTROL),
    **_rows(_spelled("vsel", "eq ge gt vs"), Kind.FLOAT_MOVE, reads_flags=True),
    **_rows("vmls vnmla vnmls vfnma vfnms", Kind.FLOAT_MULTIPLY_ADD, keeps=True),
}

_VECTOR = {
    **_rows("vldrb vldrh vldrw vldrd", Kind.VECTOR_LOAD, **_LOAD),
    **_rows("vld20 vld21 vld40 vld41 vld42 vld43", Kind.INTERLEAVING_LOAD, **_LOAD, keeps=True),
    **_rows("vstrb vstrh vstrw vstrd vst20 vst21 vst40 vst41 vst42 vst43", Kind.VECTOR_STORE, **_STORE),
    **_rows("vmov", Kind.VECTOR_MOVE),
    **_rows(_spelled("v vq vh", "add sub") + " vrhadd vcadd vhcadd vabd", Kind.VECTOR_INTEGER),
    **_rows("vand vorr veor vbic vorn vshl", Kind.VECTOR_INTEGER, is_binary=True),
    **_rows("vmvn vabs vneg vqabs vqneg vcls vclz vmax vmin vshr vbrsr vdup", Kind.VECTOR_INTEGER),
    **_rows("vrev16 vrev32 vrev64 vmovlb vmovlt vshllb vshllt", Kind.VECTOR_INTEGER),
    **_rows("vsli vsri vmaxa vmina", Kind.VECTOR_INTEGER, keeps=True),
    **_rows("vidup vddup viwdup vdwdup vshlc", Kind.VECTOR_INTEGER, results=2, keeps=True),
    **_rows("vpsel vadc vadci vsbc vsbci", Kind.VECTOR_INTEGER, is_barrier=True),
    **_rows("vrshl vqshl vqshlu vqrshl vrshr", Kind.VECTOR_ROUND, is_binary=True),
    **_rows("vmaxv vminv vmaxav vminav vabav", Kind.VECTOR_NARROW, keeps=True),
    **_rows(_spelled("vmovn vqmovn vqmovun vshrn vrshrn", "b t"), Kind.VECTOR_NARROW, keeps=True),
    # Not vqshrn or vqshrun, which binutils 2.40 encodes as these.
    **_rows(_spelled("vqrshrn vqrshrun", "b t"), Kind.VECTOR_NARROW, keeps=True),
    **_rows("vmaxnm vminnm", Kind.VECTOR_FLOAT),
    **_rows("vmaxnma vminnma vmaxnmv vminnmv vmaxnmav vminnmav", Kind.VECTOR_FLOAT, keeps=True),
    **_rows("vmul vmulh vrmulh vqdmulh vqrdmulh vcmul", Kind.VECTOR_MULTIPLY),
    **_rows(_spelled("vmull vqdmull", "b t"), Kind.VECTOR_MULTIPLY),
    **_rows(_spelled("vcvt", "- a n p m") + " " + _spelled("vrint", "a n p m x z"), Kind.VECTOR_MULTIPLY),
    **_rows("vmla vmlas vcvtb vcvtt", Kind.VECTOR_MULTIPLY, keeps=True),
    **_rows("vfma vfms vfmas vcmla", Kind.VECTOR_FUSED, keeps=True),
    **_rows(_spelled("vqd vqrd", "mlah mlash mladh mlsdh mladhx mlsdhx"), Kind.VECTOR_MULTIPLY, keeps=True),
    **_rows("vaddv vmlav " + _spelled("vmladav vmlsdav", "- x"), Kind.VECTOR_MULTIPLY),
    **_rows("vaddva vmlava " + _spelled("vmladava vmlsdava", "- x"), Kind.VECTOR_MULTIPLY, keeps=True),
    **_rows(
        "vaddlv vmlalv vrmlalvh " + _spelled("vmlaldav vmlsldav vrmlaldavh vrmlsldavh", "- x"),
        Kind.VECTOR_MULTIPLY,
        results=2,
    ),
    **_rows(
        "vaddlva vmlalva vrmlalvha " + _spelled("vmlaldava vmlsldava vrmlaldavha vrmlsldavha", "- x"),
        Kind.VECTOR_MULTIPLY,
        results=2,
        keeps=True,
    ),
    **_rows("vcmp", Kind.VECTOR_FLOAT, **_CONTROL),
    **_rows("vctp vpnot", Kind.PREDICATE, **_CONTROL),
}

_CONDITIONS = "eq ne cs hs cc lo mi pl vs vc hi ls ge lt gt le"
_MASKS = _spelled("t", "- t e tt te et ee ttt tte tet tee ett ete eet eee")


@cache
def _table() -> dict[str, Opcode]:
    """Every spelling. Where two collide, as `vmovlt` does, the one without a condition wins."""
    setters = {
        f"{name}s": replace(row, sets_flags=True, narrow_form=row.narrow_form or row.setter_is_narrow)
        for name, row in _FLAG_OPTIONAL.items()
    }
    plain = _FLAG_OPTIONAL | setters | _SCALAR | _VECTOR
    conditional = {
        name + condition: replace(row, reads_flags=True, keeps=True)
        for name, row in plain.items()
        for condition in _CONDITIONS.split()
    }
    predicated = {name + ending: replace(row, keeps=True) for name, row in _VECTOR.items() for ending in "te"}
    blocks = {
        stem + mask: Opcode(kind, 0, is_barrier=True, governs=len(mask), narrow_form=kind is Kind.IF_THEN)
        for stem, kind in (("i", Kind.IF_THEN), ("vps", Kind.PREDICATE), ("vp", Kind.VECTOR_FLOAT))
        for mask in _MASKS.split()
    }
    return conditional | predicated | plain | blocks


@cache
def opcode_of(mnemonic: str) -> Opcode | None:
    """The row for a mnemonic as an assembler takes it, such as `adds`, `bne.w` or `vstrbt.32`."""
    return _table().get(mnemonic.partition(".")[0])
