"""The TFLite importer. `model` and `support` need no TVM, and serve Relay too; the rest writes Relax."""
