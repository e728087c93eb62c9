"""Runs a TorchServe handler, and gives it the few `ts` modules that it imports."""
