"""Everything that differs between kinds of device."""

import resource
import sys

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
GIB = 2**30


class Accelerator:
    """The CPU, and the interface that the other kinds override."""

    backend = "gloo"
    pins_memory = False  # whether host memory can be pinned for faster copies

    def __init__(self, local_rank: int) -> None:
        self.device = torch.device("cpu")

    def synchronize(self) -> None:
        """Wait for the work that is queued on the device."""

    def peak_memory_gib(self) -> float:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak * (1 if sys.platform == "darwin" else 1024) / GIB


class Cuda(Accelerator):
    backend = "cuda:nccl,cpu:gloo"  # offloaded state is on the host
    pins_memory = True

    def __init__(self, local_rank: int) -> None:
        self.device = torch.device("cuda", local_rank)
        torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def peak_memory_gib(self) -> float:
        return torch.cuda.max_memory_allocated() / GIB


ACCELERATORS: dict[str, type[Accelerator]] = {"cpu": Accelerator, "cuda": Cuda}
