from pathlib import Path

from setuptools import find_packages, setup

ONNX = ["onnx>=1.17"]
NNEF = ["nnef>=1.0.10"]
# tflite-micro has development releases only; pip takes one when the requirement names one.
CHECK = ["tflite-micro>=0.dev20250101"]

setup(
    name="tvm-cmsis-ext",
    version="0.1.0",
    description="Compiles quantized neural networks for Arm Cortex-M, as a plugin for Apache TVM",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["tvm_cmsis_ext*"]),
    package_data={"": ["*.j2", "*.css"], "tvm_cmsis_ext": ["py.typed", "targets/harness/*"]},
    install_requires=[
        "apache-tvm>=0.27,<0.28",
        "jinja2>=3.1",
        "numpy>=1.26",
        "tflite>=2.18",
        "typing-extensions",
    ],
    extras_require={"onnx": ONNX, "nnef": NNEF, "check": CHECK},
    entry_points={"console_scripts": ["tvm-cmsis = tvm_cmsis_ext.cli:console"]},
)
