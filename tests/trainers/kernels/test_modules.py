"""Kernels take the place of stock code only where the mathematics is the same."""

import pytest
import torch
from torch.profiler import profile

from manyhead.trainers.kernels.modules import apply_kernels
from manyhead.trainers.kernels.registry import KERNELS
from manyhead.trainers.parallel.expert.dispatch import keep_experts_at_home
from tests.support import npu
from tests.support.reference import GPT2, LLAMA, MIXTRAL, assert_within, mean_loss, tiny_model, uneven_rows
from tests.trainers.kernels.helpers import ASCEND, restoring_kernels
from tests.trainers.models.families import tiny_fields
from tests.trainers.parallel.harness import MODELS, starting_model

NORM, ROTARY, SWIGLU = "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"


@pytest.fixture(autouse=True)
def _restore():
    with restoring_kernels():
        yield


def loss_and_gradients(model):
    loss, _ = mean_loss(model, uneven_rows(2))
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize(
    ("fields", "operators"),
    [
        *((MODELS[name], {NORM, ROTARY, SWIGLU}) for name in ("llama", "qwen3", "qwen2_moe", "deepseek_v3")),
        (MODELS["deepseek_v3"] | {"rope_interleave": False}, {NORM, ROTARY, SWIGLU}),
        (MODELS["deepseek_v2"], {NORM, SWIGLU}),  # rotates by complex numbers
        (tiny_fields("gemma"), {ROTARY}),  # adds 1 to its norms' weights, and gates with GELU
        (tiny_fields("helium") | {"mlp_bias": True}, {SWIGLU}),  # has another rotate_half, and an fp32 norm
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_a_model_computes_what_it_did(fields, operators):
    model = starting_model(fields)
    expected = loss_and_gradients(model)
    for name, form in ASCEND.items():
        KERNELS[name].fused = form
    npu.calls.clear()
    apply_kernels(model)
    for actual, wanted in zip(loss_and_gradients(model), expected, strict=True):
        assert_within(actual, wanted)
    assert set(npu.calls) == operators

    npu.calls.clear()
    loss_and_gradients(starting_model(fields))
    assert not npu.calls  # no class or module of the library has changed


def test_experts_without_tokens_call_no_operator_and_get_gradients_of_zero():
    for name, form in ASCEND.items():
        KERNELS[name].fused = form
    apply_kernels(model := tiny_model(MIXTRAL))
    keep_experts_at_home(model.model.layers, torch.float32)
    experts = model.model.layers[0].mlp.experts
    npu.calls.clear()
    experts(torch.empty(0, 32), torch.empty(0, 2, dtype=torch.int64), torch.empty(0, 2)).sum().backward()
    assert not npu.calls
    assert not any(weight.grad.any() for weight in experts.parameters())


def test_without_a_fused_form_no_module_changes():
    apply_kernels(model := tiny_model(LLAMA))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("fields", "name", "operator"),
    [(GPT2, "attention", "scaled_dot_product"), (tiny_fields("olmoe"), "grouped_linear", "grouped_mm")],
)
def test_an_undeclared_family_stops_calling_an_operator_that_is_not_in_use(fields, name, operator):
    def calls_it():
        apply_kernels(model := tiny_model(fields))
        with profile() as trace:
            mean_loss(model, uneven_rows(2))
        return any(operator in event.name for event in trace.events())

    assert calls_it()
    KERNELS[name].fused = None
    assert not calls_it()
