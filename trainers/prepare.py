"""Downloads and tokenising: once, in the launching process, before any worker starts. Nothing here needs torch."""

import contextlib
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from manyhead.conf.errors import Refusal
from manyhead.conf.schema import BUILTIN, Config, known
from manyhead.records.files import read_json, write_json
from manyhead.records.fingerprints import fingerprint
from manyhead.trainers.data.prepare import prepare_data
from manyhead.trainers.data.prepared import PreparedData
from manyhead.trainers.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_fingerprint
from manyhead.trainers.models.config import completed, pretrained_fields
from manyhead.trainers.models.folder import fetch, weight_files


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
        model.config = completed({}, _with_defaults(model.config, tokenizer), "model.config")
    _check_length(cfg)
    return ModelFiles(tokenizer, folder, None if model.from_scratch else folder)


def prepare_samples(cfg: Config, tokenizer: Tokenizer | None) -> PreparedData:
    """Derives `train.steps` from `train.epochs`, in place. The last step is filled from the next epoch."""
    data = prepare_data(cfg, tokenizer, _text_fields(cfg)["vocab_size"])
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
    generation = {name: _text_fields(cfg).get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    with contextlib.suppress(OSError, ValueError):
        generation |= read_json(files.folder / "generation_config.json") if files.folder else {}

    # The byte tokenizer says nothing about ids that another tokenizer made.
    fits = files.tokenizer is not None and len(files.tokenizer) == _text_fields(cfg)["vocab_size"]
    is_built_in = (cfg.model.tokenizer or "").startswith(BUILTIN)
    if files.tokenizer is not None and (data.uses_tokenizer or fits or not is_built_in):
        tokenizer = files.tokenizer
        tokenizer.chat_template = data.chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        earlier = generation["eos_token_id"]
        ends = [tokenizer.eos_token_id, *(earlier if isinstance(earlier, list) else [earlier])]
        ends = [end for end in dict.fromkeys(ends) if end is not None]
        generation["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
        if generation["pad_token_id"] is None:
            generation["pad_token_id"] = tokenizer.pad_token_id
    generation.pop("_from_model_config", None)
    write_json(folder / "generation_config.json", {name: v for name, v in generation.items() if v is not None})


def _with_defaults(fields: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The tokenizer gives what the config leaves open. Not the pad token: its embedding would never learn."""
    fields = dict(fields)
    if tokenizer is not None:
        fields["vocab_size"] = fields.get("vocab_size") or len(tokenizer)
        for name in ("bos_token_id", "eos_token_id"):
            token = getattr(tokenizer, name)
            if fields.get(name) is None and token is not None and token < fields["vocab_size"]:
                fields[name] = token
    return fields


def _text_fields(cfg: Config) -> dict[str, Any]:
    return cfg.model.config.get("text_config") or cfg.model.config


def _check_length(cfg: Config) -> None:
    """Rotary positions go on for ever. Learned ones end."""
    fields = _text_fields(cfg)
    longest = fields.get("n_positions") or fields.get("max_position_embeddings")
    if longest and longest < cfg.train.seq_len and not fields.get("rope_parameters"):
        raise Refusal(f"train.seq_len={cfg.train.seq_len}, but this model has {longest} positions. Lower it.")
