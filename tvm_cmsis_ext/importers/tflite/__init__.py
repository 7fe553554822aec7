"""The TFLite importer.

`model`, `compression`, `operators`, `support`, `dilation`, `reading`, `formulas` and `slices` need no TVM,
and serve Relay too. The rest writes Relax.
"""
