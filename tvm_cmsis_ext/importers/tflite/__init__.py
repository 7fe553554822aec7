"""The TFLite importer.

`model`, `support`, `dilation` and `reading` need no TVM, and serve Relay too. The rest writes Relax.
"""
