"""Downloads and tokenising: once, in the launching process, before any worker starts. Nothing here needs torch."""

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from manyhead.conf.errors import Refusal, refuse_any
from manyhead.conf.model_checks import length_problems, size_problems, text_fields
from manyhead.conf.schema import BUILTIN, Config, known
from manyhead.records.files import write_json
from manyhead.records.fingerprints import fingerprint
from manyhead.trainers.data.prepare import prepare_data
from manyhead.trainers.data.prepared import PreparedData
from manyhead.trainers.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_fingerprint
from manyhead.trainers.models.config import completed, pretrained_fields
from manyhead.trainers.models.folder import fetch, weight_files
from manyhead.trainers.plug_ins import write_rows
from manyhead.trainers.vocabulary import generation_settings, reconcile, with_defaults


@dataclass
class ModelFiles:
    tokenizer: Tokenizer | None
    folder: Path | None  # of the pretrained model
    weights: Path | None  # the same, unless the run starts from scratch


def prepare_model(cfg: Config) -> ModelFiles:
    """Completes `model.config` and pins `model.revision`, in place."""
    model, folder = cfg.model, None
    if model.pretrained:
        folder = fetch(model.pretrained, model.revision, weights=not model.from_scratch)
        if not Path(model.pretrained).is_dir():
            model.revision = folder.name
        elif model.revision:
            raise Refusal("model.revision has no effect on a folder. Remove it.")

    tokenizer = load_tokenizer(cfg)
    if folder:
        model.config = completed(pretrained_fields(folder), model.overrides, "model.overrides")
    else:
        model.config = completed({}, with_defaults(model.config, tokenizer), "model.config")
    if tokenizer is not None:
        reconcile(cfg, tokenizer)
    refuse_any([*size_problems(cfg), *length_problems(cfg)])
    return ModelFiles(tokenizer, folder, None if model.from_scratch else folder)


def prepare_samples(cfg: Config, tokenizer: Tokenizer | None) -> PreparedData:
    """Derives `train.steps` from `train.epochs`, in place. The last step is filled from the next epoch."""
    write_rows(cfg)
    data = prepare_data(cfg, tokenizer, text_fields(cfg)["vocab_size"])
    if not cfg.train.steps:
        cfg.train.steps = math.ceil(Fraction(str(cfg.train.epochs)) * data.train_samples / cfg.train.global_batch)
    return data


def weights_fingerprint(cfg: Config, weights: Path | None) -> str | None:
    return fingerprint(weight_files(weights), Path(known(cfg.data.cache_dir))) if weights else None


def fingerprints(cfg: Config, files: ModelFiles, data: PreparedData) -> dict[str, str | None]:
    return {
        "data": data.fingerprint,
        "tokenizer": tokenizer_fingerprint(files.tokenizer) if files.tokenizer is not None else None,
        "weights": weights_fingerprint(cfg, files.weights),
    }


def save_assets(cfg: Config, files: ModelFiles, data: PreparedData, folder: Path) -> None:
    """What an export needs besides weights: the tokenizer, and the tokens at which generation stops."""
    folder.mkdir(parents=True)
    tokenizer = files.tokenizer
    if tokenizer is not None and (cfg.model.tokenizer or "").startswith(BUILTIN) and not data.uses_tokenizer:
        # Bytes say nothing about the ids of another vocabulary.
        tokenizer = tokenizer if len(tokenizer) == text_fields(cfg)["vocab_size"] else None
    if tokenizer is not None:
        tokenizer.chat_template = data.chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
    write_json(folder / "generation_config.json", generation_settings(cfg, tokenizer, files.folder))
