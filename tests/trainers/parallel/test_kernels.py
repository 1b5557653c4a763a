"""The blocks of ring attention, and with them the private operators that the accelerators call."""

import pytest
import torch
import torch.nn.functional as F

from manyhead.trainers.accelerator import Accelerator, Cuda
from manyhead.trainers.parallel.context.kernels import Flash, Tiled
from manyhead.trainers.parallel.visibility import Visibility
from tests.support.reference import assert_within

LENGTH, SCALE = 10, 0.3
PLACES = torch.arange(LENGTH)
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


def inputs(**options):
    """Grouped keys, values of another size, and the output's gradient."""
    torch.manual_seed(0)
    return [torch.randn(2, heads, LENGTH, size, **options) for heads, size in ((4, 12), (2, 12), (2, 6), (4, 6))]


def assert_matches_plain_attention(kernel, mask, tolerance=1e-5, **options):
    *qkv, gradient = inputs(**options)
    output, lse = kernel.forward(*qkv)
    gradients = kernel.backward(*qkv, output, lse, gradient)

    query, key, value = qkv = [tensor.cpu().float().requires_grad_() for tensor in qkv]
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=SCALE, enable_gqa=True)
    scores = (query @ key.repeat_interleave(2, dim=1).mT * SCALE).masked_fill(~mask, -torch.inf)
    wanted = [expected, scores.logsumexp(-1), *torch.autograd.grad(expected, qkv, gradient.cpu().float())]
    for name, *pair in zip(["output", "lse", "dq", "dk", "dv"], [output, lse, *gradients], wanted, strict=True):
        assert_within(*(tensor.cpu() for tensor in pair), name, tolerance)


@pytest.mark.parametrize("causal", [True, False])
def test_the_fused_kernel(causal):
    assert_matches_plain_attention(Flash(Accelerator(0), SCALE, causal), CAUSAL | (not causal))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [True, False])
def test_the_fused_kernel_on_cuda(causal):
    kernel = Flash(Cuda(0), SCALE, causal)
    assert_matches_plain_attention(kernel, CAUSAL | (not causal), 2e-2, device="cuda", dtype=torch.bfloat16)


def test_the_cuda_operators_take_the_arguments_they_are_given():
    kernel = Flash(Cuda.__new__(Cuda), SCALE, causal=True)
    *qkv, gradient = inputs(device="meta", dtype=torch.bfloat16)
    output, lse = kernel.forward(*qkv)
    assert (output.shape, lse.shape) == (gradient.shape, gradient.shape[:3])
    assert [each.shape for each in kernel.backward(*qkv, output, lse, gradient)] == [each.shape for each in qkv]


def test_the_tiled_kernel_with_documents_and_a_window():
    sizes = [(3, 7), (9, 1)]
    documents = torch.tensor([[1] * first + [2] * second for first, second in sizes])
    apart = torch.stack([torch.block_diag(*(torch.ones(size, size) for size in row)) for row in sizes]).bool()
    kernel = Tiled(Visibility(LENGTH, documents, window=4), SCALE, PLACES, PLACES, tile=3)
    assert_matches_plain_attention(kernel, (apart & CAUSAL.triu(-3))[:, None])
