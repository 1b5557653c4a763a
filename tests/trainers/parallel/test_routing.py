"""The balance loss, the experts' load and the routers' biases belong to the step's samples, whatever the layout."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.support import reference
from tests.support.reference import MIXTRAL, assert_within, mean_loss, plain_loop
from tests.trainers.parallel.harness import MODELS, assert_matches_plain_loop, case, deeper, train_with_gradients

DEEPSEEK = deeper(MODELS["deepseek_v3"], 3)
WEIGHT, BIAS_RATE = 0.1, 0.01
balanced = partial(case, balance_loss=WEIGHT)
steered = partial(balanced, DEEPSEEK, bias_update=BIAS_RATE)

CASES = {
    1: [balanced(MIXTRAL, micro_batch=8, pack=True, recompute="layer"), steered(micro_batch=4, zero=3)],
    4: [
        balanced(deeper(MIXTRAL, 4), pp=2, layers_per_stage=1, ep=2, zero=3, micro_batch=2, recompute="mlp"),
        steered(tp=2, cp=2, ep=4, micro_batch=4, pack=True),
    ],
}


def loop_with_balance_loss(model, steps):
    """The plain loop, with the formula worked out for one sample and one layer at a time."""
    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    figures = []

    def objective(model, rows):
        losses, loads = [], dict.fromkeys(routers, 0)

        def note(router, inputs, outputs):
            logits, _, choices = outputs
            scores = logits.sigmoid() if model.config.model_type == "deepseek_v3" else logits.exp()
            probabilities = (scores / scores.sum(dim=1, keepdim=True)).mean(dim=0)
            counts = torch.bincount(choices.flatten(), minlength=len(probabilities))
            losses.append(len(counts) * (counts / choices.numel() * probabilities).sum())
            loads[router] += counts

        hooks = [router.register_forward_hook(note) for router in routers]
        language, tokens = mean_loss(model, rows)
        for hook in hooks:
            hook.remove()
        for router, load in loads.items() if model.config.model_type == "deepseek_v3" else ():
            router.e_score_correction_bias += BIAS_RATE * (load.float().mean() - load).sign()
        relative = torch.cat([load / load.float().mean() for load in loads.values()])
        balance = sum(losses) / len(rows)
        figures.append(
            {
                "loss": language.item(),
                "balance_loss": balance.item() / len(routers),
                "expert_load_max": relative.max().item(),
                "expert_load_min": relative.min().item(),
            }
        )
        return language + WEIGHT * balance, tokens

    with patch.object(reference, "mean_loss", objective):
        return [step | more for step, more in zip(plain_loop(model, steps), figures, strict=True)]


@pytest.mark.parametrize("ranks", CASES)
def test_balance_loss_and_load_match_the_formula(tmp_path, ranks):
    jobs = [each.job(tmp_path / str(index)) for index, each in enumerate(CASES[ranks])]
    for job, rows in zip(jobs, train_with_gradients(ranks, *jobs), strict=True):
        history = assert_matches_plain_loop(job, rows, loop_with_balance_loss)
        for row, expected in zip(rows, history, strict=True):
            for field in ("balance_loss", "expert_load_max", "expert_load_min"):
                assert_within(row[field], expected[field], field)
