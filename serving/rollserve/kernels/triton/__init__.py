"""The op set for CUDA: cuBLAS for the products of 16-bit matrices, and Triton for the rest."""
