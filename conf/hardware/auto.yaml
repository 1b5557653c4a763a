# CUDA devices if there are any, otherwise the CPU.
device: auto
