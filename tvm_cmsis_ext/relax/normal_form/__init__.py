"""The one form of a quantized Relax module that the pattern table reads, whoever made the module.

In it a layer is a float operator between its own dequantizes and one quantize, an operator that only selects
values works on codes, and weights are integers.
"""

from tvm_cmsis_ext.relax.normal_form.pipeline import normalize
