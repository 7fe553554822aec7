"""Any elementwise function with a scale for each channel, in integers and within a step of its exact value.

A `Response` is the exact function. `fitting` tries the `shapes` on it, the fastest first, and the layer
`Curve` computes the first that comes close enough.
"""

from tvm_cmsis_ext.layers.curves.fitting import Fit, fit_to_codes, fit_to_sums
from tvm_cmsis_ext.layers.curves.layer import Curve
from tvm_cmsis_ext.layers.curves.response import Response, Ruler
