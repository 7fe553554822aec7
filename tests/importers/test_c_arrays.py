"""A model as a C array gives what its .tflite file gives, or a message that names the fault."""

import pytest
from conftest import ROOT

import tvm_cmsis_ext
from tvm_cmsis_ext.importers.c_array import model_bytes

MODEL = ROOT / "examples/digits/digits.tflite"
DATA = MODEL.read_bytes()


def listed(spell=lambda byte: f"0x{byte:02x}", data=DATA):
    return ",\n  ".join(", ".join(map(spell, data[at : at + 12])) for at in range(0, len(data), 12))


FORMS = {
    "xxd.c": f"unsigned char digits[] = {{\n  {listed()}\n}};\nunsigned int digits_len = {len(DATA)};\n",
    "tflm.cc": f'#include "m.h"\nalignas(16) const unsigned char g_m[] = {{{listed(hex)}}};\n',
    "vendor.h": (
        "/* © 2024, int old[] = {1}; */\n#define ALIGN __attribute__((aligned(4)))\n"
        "extern const uint8_t model[];\n// see http://example.com\nnamespace app {\n"
        f"static const uint8_t model[{len(DATA)}] ALIGN PROGMEM =\n"
        f"{{ // weights\n{listed(lambda byte: f'0X{byte:X}U')},\n}};\n}}\n"
    ).replace("\n", "\r\n"),
    "several.h": (
        'const float anchors[][2] = {{1, .5f}, {2, 3}};\nconst char *labels[] = {"{", "/*"};\n'
        f"int size(void) {{ return 1; }}\nconst unsigned char m[] = {{{listed()}}};\n"
        f"int8_t in[] = {{{listed(data=bytes(9))}}};"
    ),
    "modern.hpp": f"constexpr std::array<uint8_t, {len(DATA)}> m = {{{{{listed()}}}}};",
    "signed.cpp": f"const int8_t m[] {{{listed(lambda byte: str(byte - 256 * (byte > 127)))}}};",
}


@pytest.mark.parametrize("name", FORMS)
def test_an_array_compiles_as_the_file_does(name, tmp_path):
    (tmp_path / name).write_text(FORMS[name], "utf-8-sig", newline="")
    assert tvm_cmsis_ext.compile(tmp_path / name, "host").files == tvm_cmsis_ext.compile(MODEL, "host").files


def test_an_array_can_be_checked(tmp_path):
    (tmp_path / "model.cc").write_text(FORMS["tflm.cc"])
    assert tvm_cmsis_ext.run(tmp_path / "model.cc", "host", check=True).check.passed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMS["xxd.c"] + FORMS["tflm.cc"], "2 models: digits, g_m"),
        ("int a[] = {1}, b[] = {2};", r"none of its arrays \(a, b\)"),
        (f"char m[] = {{{'9' * 5000}}};", "value 0 of m is '999"),
        ("extern const unsigned char g_model[];", "defines no array"),
        (FORMS["xxd.c"][:500], "cut short"),
        ("uint32_t m[] = {0x1c, 0x334c4654};", "value 1 of m is '0x334c4654'"),
        ("char m[] = {1, 2 3};", "value 1 of m is '2 3'"),
        (f"char image[] = {{{listed(data=bytes(20))}}};", "image is not a TFLite model"),
    ],
    ids=range(8),
)
def test_other_sources_are_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "model.cc").write_text(text)
    with pytest.raises(tvm_cmsis_ext.Error, match=message):
        tvm_cmsis_ext.inspect(tmp_path / "model.cc")


@pytest.mark.parametrize("piece", ["a", "a[] ", "/* ", '"\\', "\n", " ", "{", "a[", "a ", "{a;"])
def test_a_megabyte_of_anything_is_refused_at_once(piece, tmp_path):
    """In quadratic time, this would take hours."""
    (tmp_path / "model.h").write_text(piece * (2**20 // len(piece)))
    with pytest.raises(tvm_cmsis_ext.Error, match="defines no array"):
        model_bytes(tmp_path / "model.h")
