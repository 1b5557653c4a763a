"""Data parallelism changes the speed, never the mathematics."""

import pytest
import torch

from tests.support.reference import (
    GPT2,
    LLAMA,
    MIXTRAL,
    assert_same_curve,
    assert_within,
    mean_loss,
    plain_loop,
    tiny_model,
    uneven_rows,
)
from tests.support.training import Job, in_steps, train

ROWS = uneven_rows(24)
HELD_OUT = uneven_rows(5, seed=1)  # divides by no number of ranks
TIED = {**LLAMA, "tie_word_embeddings": True}
FSDP = {"parallelism.zero": 3}

LAYOUTS = {
    1: [(LLAMA, {}), (LLAMA, {**FSDP, "train.micro_batch": 8}), (TIED, {"train.micro_batch": 4, "data.pack": True})],
    2: [
        (LLAMA, {"train.micro_batch": 2}),
        (LLAMA, {**FSDP, "train.micro_batch": 4, "data.pack": True}),
        (LLAMA, {"parallelism.zero": 1}),
        (LLAMA, {"parallelism.zero": 2}),
        (TIED, {**FSDP, "parallelism.offload": "all", "train.recompute": "layer"}),
        (GPT2, {**FSDP, "train.micro_batch": 2, "train.recompute": "layer"}),
        (MIXTRAL, {**FSDP, "train.micro_batch": 2}),
    ],
    4: [(LLAMA, {}), (TIED, {**FSDP, "train.micro_batch": 2}), (LLAMA, {**FSDP, "parallelism.replicas": 2})],
}


def check_against_plain_loop(tmp_path, ranks, layouts, device="cpu"):
    jobs, models = [], []
    for index, (fields, settings) in enumerate(layouts):
        models.append(tiny_model(fields))
        models[-1].save_pretrained(start := tmp_path / f"start{index}")
        jobs.append(Job(tmp_path / f"job{index}", ROWS, settings, fields, start, HELD_OUT))

    for job, model, rows in zip(jobs, models, train(ranks, *jobs, device=device), strict=True):
        print("checking", job.model["model_type"], job.settings)
        assert_same_curve(rows, plain_loop(model, in_steps(ROWS)))
        job.assert_weights_match(model)
        assert_within(rows[-1]["eval_loss"], mean_loss(model, HELD_OUT)[0], "eval_loss")


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_every_layout_matches_a_plain_loop(tmp_path, ranks):
    check_against_plain_loop(tmp_path, ranks, LAYOUTS[ranks])


@pytest.mark.gpu
def test_cuda_matches_a_plain_loop(tmp_path):
    check_against_plain_loop(tmp_path, 1, LAYOUTS[1] + LAYOUTS[2], device="cuda")


def test_the_seed_gives_the_same_initial_weights_on_every_layout(tmp_path):
    wide = {**TIED, "vocab_size": 5003}  # shards and blocks of the embedding end in different places
    frozen = {"optim.lr": 0, "train.steps": 1}
    alone = Job(tmp_path / "alone", ROWS, frozen, wide)
    other_seed = Job(tmp_path / "other", ROWS, {**frozen, "train.seed": 5}, wide)
    train(1, alone, other_seed)
    shared = [
        Job(tmp_path / f"{n}_{zero}", ROWS, {**frozen, "parallelism.zero": zero}, wide)
        for n in (2, 4)
        for zero in (0, 3)
    ]
    train(2, *shared[:2])
    train(4, *shared[2:])

    for name, _ in tiny_model(wide).named_parameters():
        expected = alone.weights().read(name)
        assert all(torch.equal(job.weights().read(name), expected) for job in shared), name
        assert "norm" in name or not torch.equal(other_seed.weights().read(name), expected), name


def test_a_checkpoint_continues_on_another_number_of_ranks(tmp_path):
    model = tiny_model(LLAMA)
    model.save_pretrained(tmp_path / "start")
    rows = []
    for steps, ranks, layout in [(1, 2, FSDP), (2, 4, FSDP), (3, 1, {})]:
        job = Job(tmp_path / "job", ROWS, {**layout, "train.steps": steps}, pretrained=tmp_path / "start")
        rows += train(ranks, job)[0]
    assert_same_curve(rows, plain_loop(model, in_steps(ROWS)))
    job.assert_weights_match(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_16_bit_training_stays_near_fp32(tmp_path, device):
    model = tiny_model(LLAMA)
    model.save_pretrained(tmp_path / "start")
    settings = {
        "bf16": {**FSDP, "train.precision": "bf16"},
        "fp16": {"train.precision": "fp16", "train.loss_scale": 256, "train.loss_scale_window": 2},
        "overflow": {**FSDP, "train.precision": "fp16", "train.loss_scale": 2**26},
    }
    jobs = [Job(tmp_path / name, ROWS, values, pretrained=tmp_path / "start") for name, values in settings.items()]
    bf16, fp16, overflow = train(2 if device == "cpu" else 1, *jobs, device=device)

    expected = plain_loop(model, in_steps(ROWS))
    assert_same_curve(bf16, expected, tolerance=2e-2)
    assert bf16[0]["grad_norm"] != pytest.approx(expected[0]["grad_norm"], rel=1e-6)
    assert_same_curve(fp16, expected, tolerance=3e-3)
    assert [row["loss_scale"] for row in fp16] == [256, 256, 512]
    assert_same_curve(overflow, expected, tolerance=3e-3)  # no step was lost while the scale came down
    assert overflow[0]["loss_scale"] < 2**22
