"""Calls to Arm's CMSIS-NN library, which the user builds and links."""
