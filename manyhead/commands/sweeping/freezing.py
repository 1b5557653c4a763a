"""A job is written into the sweep's folder before any starts, and is later made again from there alone."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

import yaml

from manyhead.commands.amending import with_copies
from manyhead.commands.job import Job
from manyhead.conf.compose import Composer, Composition
from manyhead.conf.errors import Refusal
from manyhead.conf.frozen import Values, assign, from_values, to_yaml
from manyhead.conf.layers import Layer
from manyhead.conf.schema import Config
from manyhead.launchers.environment import adopt, environment, in_force
from manyhead.records import provenance
from manyhead.records.files import read_json, write_files, write_json, write_text
from manyhead.records.run_folder import FORMAT_VERSION
from manyhead.records.sweep_folder import Entry, SweepFolder

log = logging.getLogger(__name__)

OF_THE_SWEEP = ("config.yaml", "job.json")
IN_PLACE = ("inputs/hostfile", "inputs/script")  # a job reads the originals, so its copies must be of today's


def freeze(sweep: SweepFolder, entry: Entry, job: Job) -> None:
    """manyhead's source is kept once for all jobs."""
    cfg, folder = job.composition.cfg, sweep.frozen(entry).path
    source = {"code" / name for name in provenance.source()}
    if not sweep.code.exists():
        write_files(sweep.code, provenance.source())
    folder.mkdir(parents=True, exist_ok=True)
    write_files(folder, {name: contents for name, contents in job.copies.items() if name not in source})
    write_text(folder / "config.yaml", to_yaml(cfg))
    variables, of_the_config = in_force(cfg, environment(cfg)), {"OMP_NUM_THREADS", *cfg.env}
    facts = {
        "choices": job.composition.choices,
        "fingerprints": job.fingerprints,
        "environment": {name: value for name, value in variables.items() if name not in of_the_config},
    }
    write_json(folder / "job.json", {"format_version": FORMAT_VERSION, **facts})


def frozen_values(sweep: SweepFolder, entry: Entry) -> Values:
    file = sweep.frozen(entry).path / "config.yaml"
    try:
        values = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise Refusal(f"Cannot read {file}: {error}. Restore it from a copy of the sweep.") from error
    for key, value in sweep.hosts.items():
        assign(values, key, deepcopy(value))
    return values


def config_with_copies(sweep: SweepFolder, entry: Entry) -> Config:
    """It reads the sweep's copies of the small inputs, whatever has become of the originals."""
    frozen, values = sweep.frozen(entry), frozen_values(sweep, entry)
    deepspeed = frozen.inputs / "deepspeed.json" if values["parallelism"]["deepspeed_config"] else None
    return from_values(with_copies(values, frozen, deepspeed))


def thaw(sweep: SweepFolder, entry: Entry, composer: Composer) -> tuple[Job, dict[str, str]]:
    """The job, and the environment that was recorded for it. Large inputs are not copied, so they are checked."""
    folder = sweep.frozen(entry).path
    facts = read_json(folder / "job.json")
    composition = Composition(config_with_copies(sweep, entry), {}, Layer(), facts["choices"])
    adopt(composition.cfg)
    job = Job.prepare(composer, composition, own_code=_read(folder / "code"))
    _compare(facts["fingerprints"], job.fingerprints, composition.cfg)
    composition.cfg = from_values(frozen_values(sweep, entry))
    source = {"code" / name: contents for name, contents in _read(sweep.code).items()}
    own = {name: contents for name, contents in _read(folder).items() if not _is_under(name, *OF_THE_SWEEP, *IN_PLACE)}
    job.copies = source | own | {name: contents for name, contents in job.copies.items() if _is_under(name, *IN_PLACE)}
    return job, facts["environment"]


def _compare(then: Mapping[str, str | None], now: Mapping[str, str | None], cfg: Config) -> None:
    changed = " and ".join(name for name in then if now.get(name) != then[name])
    if changed and cfg.task_name == "script":  # an argument may name a file that the jobs write
        log.warning("The %s changed after the sweep had started, and the script reads what is there now.", changed)
    elif changed:
        raise Refusal(
            f"The {changed} changed after the sweep had started, so this job would not compare with the others. "
            "Put the original back, and resume the sweep."
        )


def _is_under(name: Path, *places: str) -> bool:
    return any(map(name.is_relative_to, places))


def _read(folder: Path) -> dict[Path, bytes]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if "__pycache__" not in name.parts}
