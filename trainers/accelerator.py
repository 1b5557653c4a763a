"""Everything that differs between kinds of device."""

import resource
import sys
from collections.abc import Callable

import torch
from torch import Tensor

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

    def send_to_host(self, tensor: Tensor) -> Tensor:
        """Start a copy that runs beside computation. Only `fetch_from_host` may read it."""
        return tensor.clone()

    def fetch_from_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start the copy back. The function that is returned waits for it."""
        copy = tensor.clone()
        return lambda: copy

    def has_flash_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        return True

    def flash_attention(self, qkv: list[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and each query's log-sum-exp, which torch's public attention does not return.

        Queries, keys and values are [rows, heads, length, size], with one size that is a multiple of 8.
        """
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, causal, scale=scale)

    def flash_attention_backward(
        self, gradient: Tensor, qkv: list[Tensor], output: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(gradient, *qkv, output, lse, 0.0, causal, scale=scale)


class Cuda(Accelerator):
    backend = "cuda:nccl,cpu:gloo"  # offloaded state is on the host
    pins_memory = True

    def __init__(self, local_rank: int) -> None:
        self.device = torch.device("cuda", local_rank)
        torch.cuda.set_device(self.device)
        self.copies = torch.cuda.Stream()  # one for both directions, so that a fetch follows its send

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def peak_memory_gib(self) -> float:
        return torch.cuda.max_memory_allocated() / GIB

    def send_to_host(self, tensor: Tensor) -> Tensor:
        copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
        self._copy_aside(tensor, copy, on_device=tensor)
        return copy

    def fetch_from_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = torch.empty_like(tensor, device=self.device)
        done = self._copy_aside(tensor, copy, on_device=copy)

        def wait() -> Tensor:
            torch.cuda.current_stream().wait_event(done)
            return copy

        return wait

    def _copy_aside(self, source: Tensor, target: Tensor, on_device: Tensor) -> torch.cuda.Event:
        self.copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.copies):
            target.copy_(source, non_blocking=True)
        on_device.record_stream(self.copies)  # or its memory could be handed out again in mid-copy
        return self.copies.record_event()

    def has_flash_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        return dtype != torch.float32 and head_size <= 256 and torch.cuda.get_device_capability() >= (8, 0)

    def flash_attention(self, qkv: list[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention(*qkv, 0.0, causal, scale=scale)[:2]

    def flash_attention_backward(
        self, gradient: Tensor, qkv: list[Tensor], output: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        lengths = (None, None, qkv[0].size(2), qkv[1].size(2))  # all rows are equally long
        seed, offset = (lse.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))  # read only for dropout
        backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
        return backward(gradient, *qkv, output, lse, *lengths, 0.0, causal, seed, offset, scale=scale)


ACCELERATORS: dict[str, type[Accelerator]] = {"cpu": Accelerator, "cuda": Cuda}
