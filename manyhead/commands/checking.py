"""What every command does to a composed config before it acts on it: check it, and derive the rest."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from manyhead.conf.checks import config_problems, input_settings_problems, looks_like_path
from manyhead.conf.compose import Composition
from manyhead.conf.errors import Refusal, refuse_any
from manyhead.conf.layout_checks import default_micro_batch, layout_problems, packs_by_default
from manyhead.conf.rehearsal import widen_for_devices
from manyhead.conf.schema import BUILTIN, HUB_DATASET, Config
from manyhead.launchers.environment import adopt
from manyhead.launchers.handover import slurm_problems
from manyhead.launchers.machine import fit_to_machine
from manyhead.launchers.placement import Placement, place
from manyhead.launchers.sizing import a_node, size_cluster
from manyhead.trainers.data.files import expand
from manyhead.trainers.data.settings import problems_with_settings


def check(composition: Composition, is_new: bool = True) -> None:
    """Fits the config to its cluster, in place, and refuses it with all its problems at once. This is quick."""
    cfg = composition.cfg
    placement, problems = place_on_cluster(composition, is_new)
    problems = fit_to_machine(cfg, a_node(cfg, placement)) + problems
    if is_new:
        widen_for_devices(cfg, composition.command_line)
    problems += config_problems(cfg, composition.command_line)
    if not cfg.model.config and problems == list(layout_problems(cfg)):
        problems = []  # `derive` finds them again, and by then knows the pretrained model well enough to advise
    refuse_with(composition, problems)


def place_on_cluster(composition: Composition, is_new: bool = True) -> tuple[Placement, list[str]]:
    """The problems so far are returned, or refused at once where the next step would contact another host."""
    cfg = composition.cfg
    problems = [*slurm_problems(cfg), *(input_problems(cfg) if is_new else ())]
    try:
        placement = place(cfg.cluster)
    except Refusal as refusal:
        problems += refusal.problems
    else:
        problems += size_cluster(cfg, placement)
        if placement.way not in ("ssh", "srun"):
            return placement, problems
    refuse_with(composition, [*problems, *input_settings_problems(cfg, composition.command_line)])
    return placement, []


def refuse_with(composition: Composition, problems: list[str]) -> None:
    """A bad value was replaced by its default, so whatever else is said about its key is beside the point."""
    bad_keys = [re.compile(rf"(?<![\w.]){re.escape(key)}(?![\w.]*\w)") for key in composition.problems if "." in key]
    others = [problem for problem in problems if not any(key.search(problem) for key in bad_keys)]
    refuse_any([*composition.problems.values(), *others])
    _anchor_paths(composition.cfg)
    adopt(composition.cfg)


def input_problems(cfg: Config) -> Iterator[str]:
    for key, name in (("model.pretrained", cfg.model.pretrained), ("model.tokenizer", cfg.model.tokenizer)):
        if name and looks_like_path(name) and not Path(name).expanduser().exists():
            yield f"{key}={name} does not exist. Give a folder or a Hub id."
    yield from problems_with_settings(cfg.data)
    for key, entries in (("data.path", cfg.data.path), ("data.eval_path", cfg.data.eval_path)):
        for entry in entries:
            try:
                expand(entry)
            except Refusal as refusal:
                yield f"{key}: {refusal}"


def _anchor_paths(cfg: Config) -> None:
    """A frozen config means the same from every working folder."""

    def anchored(path: str) -> str:
        return path if path.startswith((BUILTIN, HUB_DATASET)) else os.path.abspath(Path(path).expanduser())  # noqa: PTH100

    model, data = cfg.model, cfg.data
    cfg.output_root = anchored(cfg.output_root)
    data.path, data.eval_path = ([anchored(entry) for entry in entries] for entries in (data.path, data.eval_path))
    data.cache_dir = anchored(data.cache_dir or f"{cfg.output_root}/.cache")
    if template_file(cfg):
        data.template = anchored(data.template)
    model.pretrained, model.tokenizer = (
        anchored(name) if name and looks_like_path(name) else name for name in (model.pretrained, model.tokenizer)
    )
    cfg.checkpoint.dir = cfg.checkpoint.dir and anchored(cfg.checkpoint.dir)
    cfg.cluster.hostfile = cfg.cluster.hostfile and anchored(cfg.cluster.hostfile)
    layout = cfg.parallelism
    layout.deepspeed_config = layout.deepspeed_config and anchored(layout.deepspeed_config)


def template_file(cfg: Config) -> Path | None:
    template = cfg.data.template
    is_file = "{" not in template and template not in ("auto", "tokenizer", "none")
    return Path(template).expanduser() if is_file else None


def derive(composition: Composition) -> None:
    """Once the model's config is complete: checks the layout against it, and fills in the remaining keys."""
    cfg = composition.cfg
    refuse_any(config_problems(cfg, composition.command_line))
    cfg.train.micro_batch = cfg.train.micro_batch or default_micro_batch(cfg)
    cfg.export.dtype = cfg.export.dtype or cfg.train.precision
    if cfg.data.pack is None:
        cfg.data.pack = packs_by_default(cfg)
