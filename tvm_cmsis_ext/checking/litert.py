"""LiteRT's reference kernels, which stand in for what TFLM lacks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tvm_cmsis_ext.errors import Error


class Interpreter:
    """Runs a model of one kind of operator."""

    def __init__(self, file: bytes, operator: str) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter as Runtime
            from ai_edge_litert.interpreter import OpResolverType
        except ModuleNotFoundError:
            raise Error(
                "TensorFlow Lite Micro cannot run this model alone, so checking it needs LiteRT too: "
                "pip install ai-edge-litert"
            ) from None
        self.operator, kernels = operator, OpResolverType.BUILTIN_REF
        if operator == "LOCAL_RESPONSE_NORMALIZATION":  # its reference kernel's window is one channel short
            kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with self._running():
            self._runtime = Runtime(model_content=file, experimental_op_resolver_type=kernels)
            self._runtime.allocate_tensors()

    def invoke(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        runtime = self._runtime
        with self._running():
            for details, values in zip(runtime.get_input_details(), inputs, strict=True):
                if values.size:
                    runtime.set_tensor(details["index"], np.asarray(values))
            runtime.invoke()
            return [
                np.asarray(runtime.get_tensor(details["index"])) for details in runtime.get_output_details()
            ]

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            message = f"cannot check this model: LiteRT cannot run its {self.operator} ({cause})"
            if self.operator in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"):
                message += "; if an input holds indices, give valid ones with --input"
            raise Error(message) from None
