"""--format cmsis-pack: what the description lists, and the conditions on the core."""

import zipfile
from xml.etree import ElementTree

import pytest
from bare_metal import DIGITS

from tvm_cmsis_ext import api
from tvm_cmsis_ext.testing import Network, load_bytes

HELIUM = {"Cortex-M52", "Cortex-M55", "Cortex-M85"}
DSP = HELIUM | {"Cortex-M4", "Cortex-M7", "Cortex-M33", "Cortex-M35P"}


def conditions(model, cpu, **options):
    text = api.compile(model, cpu, format="cmsis-pack", **options).package["tvm-cmsis.model.pdsc"]
    rules = ElementTree.fromstring(text).find(".//condition[@id='Target']")
    others = {
        f"{rule.tag} {value}" for rule in rules if rule.tag != "accept" for value in rule.attrib.values()
    }
    return {rule.get("Dcore") for rule in rules.iter("accept")}, others - {
        "require Compiler",
        "deny Big-endian",
    }


def test_the_pack_holds_its_description_and_what_that_lists(tmp_path):
    api.compile(DIGITS, "cortex-m4", tmp_path, name="kws", format="cmsis-pack", package_version="2.1.0")
    with zipfile.ZipFile(tmp_path / "tvm-cmsis.kws.2.1.0.pack") as pack:
        held = {name: pack.read(name) for name in pack.namelist()}
    assert all((tmp_path / name).read_bytes() == data for name, data in held.items())
    description = ElementTree.fromstring(held.pop("tvm-cmsis.kws.pdsc"))
    assert description.find("releases/release").get("version") == "2.1.0"
    listed = {file.get("name"): file.get("category") for file in description.iter("file")}
    assert listed == {
        "Source/kws.h": "header",
        "Source/kws.c": "sourceC",
        "Source/kws_kernels.S": "sourceAsm",
    }
    assert listed.keys() == held.keys()


def test_an_integer_model_suits_the_cores_with_its_instructions():
    assert conditions(DIGITS, "cortex-m55") == (HELIUM, {"deny NO_MVE"})
    assert conditions(DIGITS, "cortex-m4") == (DSP, {"deny NO_DSP"})
    cores = DSP | {"Cortex-M0", "Cortex-M0+", "Cortex-M3", "Cortex-M23"}
    assert conditions(DIGITS, "cortex-m0", kernels="cmsis-nn") == (cores, {"require CMSIS", "require NN Lib"})


@pytest.mark.relax
def test_a_float_model_needs_its_fpu_too():
    net = Network(0, "float32")
    model = load_bytes(net.build(net.dense(net.input((1, 16)), 8)))
    assert conditions(model, "cortex-m7") == (DSP - {"Cortex-M4"}, {"deny NO_DSP", "deny NO_FPU"})
    assert conditions(model, "cortex-m55") == (HELIUM, {"deny NO_MVE", "deny NO_FPU", "require FP_MVE"})
