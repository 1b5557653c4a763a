"""The stock `forward`, which the DeepSpeed engine runs, keeps packed samples apart. test_layouts.py has the other."""

import pytest
import torch

from manyhead.conf.families import FAMILIES, PACKABLE
from manyhead.trainers.batches import collate
from manyhead.trainers.loss import summed_loss
from tests.support.reference import assert_within, mean_loss
from tests.support.training import as_sample
from tests.trainers.parallel.harness import MODELS, ROWS, starting_model


# The stock sparse attention does not, and the DeepSpeed engine is refused for it.
@pytest.mark.parametrize("family", [name for name in sorted(PACKABLE) if not FAMILIES[name].sparse])
def test_packed_samples_give_the_gradients_of_separate_ones(family):
    model, batch = starting_model(MODELS[family]), collate([as_sample(row) for row in ROWS], pack=True)
    assert batch.packed
    losses = summed_loss(model, batch) / batch.target_count(), mean_loss(model, ROWS)[0]
    names, weights = zip(*model.named_parameters(), strict=True)
    for name, packed, separate in zip(names, *(torch.autograd.grad(loss, weights) for loss in losses), strict=True):
        assert_within(packed, separate, name)
