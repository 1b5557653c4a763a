"""Makes a stock model call the kernels. A module is changed only if its code is that which the kernel stands for."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama import modeling_llama as llama

from manyhead.conf.errors import Refusal
from manyhead.conf.families import FAMILIES
from manyhead.trainers.kernels.attention import attention
from manyhead.trainers.kernels.experts import grouped_linear
from manyhead.trainers.kernels.layers import rms_norm, rotary_half, rotary_interleaved, swiglu
from manyhead.trainers.kernels.registry import Kernel

ROTATIONS = {
    "apply_rotary_pos_emb": (llama.apply_rotary_pos_emb, rotary_half),
    "apply_rotary_pos_emb_interleave": (deepseek.apply_rotary_pos_emb_interleave, rotary_interleaved),
}


def apply_kernels(model: nn.Module) -> None:
    """Call this before anything wraps a module's `forward`, as tensor parallelism and recomputation do."""
    if isinstance(model, PreTrainedModel) and model.config.model_type not in FAMILIES:
        _unfuse_undeclared(model)
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if rms_norm.fused and is_rms_norm(module):
            module.forward = partial(_normalize, module)
        elif swiglu.fused and is_swiglu_mlp(module):
            module.forward = partial(_gated_mlp, module)
        elif fused := {name: partial(_rotate, turn) for name, turn in rotations(module).items() if turn.fused}:
            module.forward = MethodType(_with_globals(type(module).forward, fused), module)


def is_rms_norm(module: nn.Module) -> bool:
    return _same_code(type(module).forward, llama.LlamaRMSNorm.forward)


def is_swiglu_mlp(module: nn.Module) -> bool:
    return _same_code(type(module).forward, llama.LlamaMLP.forward) and is_silu(module.act_fn)


def is_silu(activation: object) -> bool:
    return type(activation) in (nn.SiLU, SiLUActivation)


def rotations(module: nn.Module) -> dict[str, Kernel]:
    """The stock rotary functions that this module's `forward` calls, by name, and the kernel for each."""
    forward, found = _bare(type(module).forward), {}
    for name in ROTATIONS.keys() & forward.__code__.co_names & forward.__globals__.keys():
        function, (stock, turn) = _bare(forward.__globals__[name]), ROTATIONS[name]
        helper = function.__globals__.get("rotate_half", llama.rotate_half)  # some families redefine only this
        if _same_code(function, stock) and _same_code(helper, llama.rotate_half):
            found[name] = turn
    return found


def _unfuse_undeclared(model: Any) -> None:
    """Its own code calls torch's fused operators, so where those are not in use it must be told."""
    if not attention.fused and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")
        if model.config._attn_implementation != "eager":
            raise Refusal(
                f"The fused attention is not to be used, and transformers cannot switch a {model.config.model_type} "
                "model to another. Set kernels=auto, on a device where it passes its check."
            )
    if not grouped_linear.fused and model.config._experts_implementation != "eager":
        model.set_experts_implementation("eager")


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(swiglu(torch.cat([mlp.gate_proj(x), mlp.up_proj(x)], dim=-1)))


def _rotate(turn: Kernel, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, unsqueeze_dim: int = 1) -> list[Tensor]:
    return [turn(heads, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)) for heads in (q, k)]


def _same_code(function: Callable, other: Callable) -> bool:
    def instructions(of: Callable) -> tuple:
        constants = [constant for constant in of.__code__.co_consts if constant not in (of.__doc__, None)]
        return of.__code__.co_code, of.__code__.co_names, constants, of.__defaults__

    return instructions(_bare(function)) == instructions(_bare(other))


def _bare(function: Callable) -> Callable:
    """Without the wrappers that rename arguments or fetch kernels from the Hub. Others, such as `no_grad`, stay."""
    if isinstance(function, nn.Module):  # what the `kernels` package makes of a function
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", type(function).forward)
    libraries = ("transformers.", "kernels.")
    return inspect.unwrap(function, stop=lambda wrapper: not wrapper.__globals__["__name__"].startswith(libraries))


def _with_globals(function: Callable, changed: dict[str, Any]) -> Callable:
    """A copy that finds other things under these names. Rotation is no module, so it cannot be swapped as one."""
    function = _bare(function)
    names = function.__globals__ | changed
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
