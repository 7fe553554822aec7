"""Opens the body of each ONNX Scan to a check layer by layer: its roundings add up from step to step."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import onnx
from onnx import helper

from tvm_cmsis_ext.importers.onnx.model import Editor, rename_reads
from tvm_cmsis_ext.importers.onnx.types import described


def open_scans(
    graph: onnx.GraphProto, wanted: Collection[str], stand_ins: Mapping[str, tuple[str, np.ndarray]]
) -> dict[str, str]:
    """Has each Scan write the `wanted` tensors of its body at every step, and read those with a stand-in,
    which is a sequence of the outer graph, from there. Returns the label of each output that it adds."""
    scans = [
        (node, helper.get_node_attr_value(node, "body")) for node in graph.node if node.op_type == "Scan"
    ]
    uses, labels = Counter(name for _, body in scans for node in body.node for name in node.output), {}
    for scan, body in scans:
        own = [name for node in body.node for name in node.output if name in wanted and uses[name] == 1]
        replaced = {name: f"{name} in its place" for name in own if name in stand_ins}
        rename_reads(body, replaced)
        # A body's outputs are all different tensors, and none is an input.
        copied = partial(Editor(body, f"{scan.output[0]} copy").add, "Identity")
        for output in body.output:
            if output.name in replaced:
                output.name = copied(replaced[output.name])
        for name, inner in replaced.items():
            outer, values = stand_ins[name]
            scan.input.append(outer)
            body.input.append(described(inner, values.dtype, values.shape[1:]))
        for name in own:
            body.output.add(name=copied(name))
            scan.output.append(f"{name} at each step")
            labels[graph.output.add(name=scan.output[-1]).name] = name
        for attribute in scan.attribute:
            if attribute.name == "num_scan_inputs":
                attribute.i += len(replaced)
            elif attribute.name.startswith("scan_"):  # axes and directions
                attribute.ints.extend([0] * len(replaced if "input" in attribute.name else own))
    return labels
