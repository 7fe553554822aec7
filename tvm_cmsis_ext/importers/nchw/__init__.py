"""What the ONNX and NNEF importers share: from channels-first dequantize, operator, quantize to NHWC int8.

`sliding`, `indexing`, `resizing` and `operators` build the first form. `integers` turns each quantized
stretch of it into layers that the pattern table matches, with a transpose on either side of each window.
`transposes` cancels those.
"""
