"""Whether a tokenizer belongs to a model, and which tokens begin and end a text."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from manyhead.conf.errors import Refusal
from manyhead.conf.model_checks import text_fields
from manyhead.conf.schema import BUILTIN, Config
from manyhead.records.files import read_json
from manyhead.trainers.data.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

AGREEMENT = 0.9  # chat models rename a few reserved tokens, and embeddings are padded


def with_defaults(fields: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The tokenizer gives what the config leaves open. Not the pad token: its embedding would never learn."""
    fields = dict(fields)
    if tokenizer is not None:
        fields["vocab_size"] = fields.get("vocab_size") or len(tokenizer)
        for name in ("bos_token_id", "eos_token_id"):
            token = getattr(tokenizer, name)
            if fields.get(name) is None and token is not None and token < fields["vocab_size"]:
                fields[name] = token
    return fields


def reconcile(cfg: Config, tokenizer: Tokenizer) -> None:
    """Names what does not fit. Where the config's BOS or EOS is an ordinary token, the tokenizer's replaces it."""
    model, fields = cfg.model, text_fields(cfg)
    if model.pretrained and model.tokenizer and not model.from_scratch:
        _refuse_a_stranger(cfg, tokenizer)
    if not model.pretrained and (model.tokenizer or "").startswith(BUILTIN):
        return
    if not AGREEMENT * fields["vocab_size"] <= len(tokenizer) <= fields["vocab_size"]:
        message = "The tokenizer has %d tokens, and the model's vocab_size is %d. Check that they belong together."
        log.warning(message, len(tokenizer), fields["vocab_size"])
    for name in ("bos_token_id", "eos_token_id"):
        given, own = fields.get(name), getattr(tokenizer, name)
        if given is not None and own is not None and not _special(given, tokenizer):
            log.warning("The model's %s %s is no special token of the tokenizer. Using its %d.", name, given, own)
            fields[name] = own


def generation_settings(cfg: Config, tokenizer: Tokenizer | None, pretrained: Path | None) -> dict[str, Any]:
    """Those of the pretrained model, if any, made to stop at the EOS that was trained on."""
    settings = {name: text_fields(cfg).get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    with contextlib.suppress(OSError, ValueError):
        settings |= read_json(pretrained / "generation_config.json") if pretrained else {}
    if tokenizer is not None:
        ends = _special([tokenizer.eos_token_id, *_listed(settings["eos_token_id"])], tokenizer)
        settings["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
        for name in ("bos_token_id", "pad_token_id"):
            if not _special(settings[name], tokenizer):
                settings[name] = getattr(tokenizer, name)
    return {name: value for name, value in settings.items() if value is not None and name != "_from_model_config"}


def _refuse_a_stranger(cfg: Config, tokenizer: Tokenizer) -> None:
    try:
        own = load_tokenizer(replace(cfg, model=replace(cfg.model, tokenizer=None)))
    except Refusal:  # which may be why another was given
        return
    if own is None:
        return
    learnt = own.get_vocab().items()
    if len(learnt & tokenizer.get_vocab().items()) < AGREEMENT * len(learnt):
        raise Refusal(
            f"model.tokenizer={cfg.model.tokenizer} has another vocabulary than {cfg.model.pretrained} was trained "
            f"with ({len(tokenizer)} and {len(learnt)} tokens). Remove it, or set model.from_scratch=true."
        )


def _special(ids: Any, tokenizer: Tokenizer) -> list[int]:
    special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    return [token for token in dict.fromkeys(_listed(ids)) if token in special]


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]
