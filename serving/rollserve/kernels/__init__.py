"""The handful of fused ops that a decoder is made of: in C++ for CPUs, and in plain torch."""
