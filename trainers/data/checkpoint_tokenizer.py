"""The tokenizer of a folder or Hub repository. Where it names a class of its own, a stock one reads its files."""

from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from manyhead.conf.errors import Refusal
from manyhead.records.files import read_json

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")
_PROBES = ("Hello, world.", "  two spaces\n\tand 12345 + x_1", "天工，你好。", "naïve 🙂")


def read_tokenizer(name: str, revision: str | None) -> Any | None:
    folder = _local_folder(name, revision)
    settings = _settings(folder / "tokenizer_config.json")
    model_settings = _settings(folder / "config.json")
    declared = settings.get("tokenizer_class") or model_settings.get("tokenizer_class")
    if not declared and not any((folder / file).exists() for file in _VOCABULARIES):
        return None
    if declared:
        is_stock = hasattr(transformers, declared.removesuffix("Fast")) or hasattr(transformers, declared)
    else:
        is_stock = model_settings.get("model_type") in transformers.CONFIG_MAPPING
    if is_stock:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    else:
        tokenizer = _with_stock_class(folder, settings, name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Refusal(f"The tokenizer of {name} has no tokenizer.json form. Set model.tokenizer to one that has.")
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # the library makes up an empty one
        raise Refusal(f"{name} names a tokenizer, but lacks its vocabulary. Add its files, or set model.tokenizer.")
    tokenizer.init_kwargs.pop("auto_map", None)  # an export must not point to code that it does not hold
    return tokenizer


def _local_folder(name: str, revision: str | None) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".", "~")):
        raise Refusal(f"{name} is not a folder. Give the folder that holds the tokenizer's files, or a Hub id.")
    wanted = [*_VOCABULARIES, "merges.txt", "config.json", "*token*.json", "chat_template.*"]
    with huggingface_hub.utils.disable_progress_bars():
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted))


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _with_stock_class(folder: Path, settings: dict[str, Any], name: str) -> Any:
    if (folder / "tokenizer.json").exists():
        return transformers.TokenizersBackend.from_pretrained(folder)
    if (folder / "tokenizer.model").exists():
        # Such classes are copies of Llama's, which adds BOS unless told not to.
        add_bos = settings.get("add_bos_token", True)
        tokenizer = transformers.TokenizersBackend.from_pretrained(folder, add_bos_token=add_bos, legacy=True)
        _check_against_sentencepiece(tokenizer, folder / "tokenizer.model")
        return tokenizer
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return transformers.GPT2Tokenizer.from_pretrained(folder)
    raise Refusal(
        f"The tokenizer of {name} needs its own code, which is never run. "
        "Set model.tokenizer to a folder with tokenizer.json, tokenizer.model, or vocab.json and merges.txt."
    )


def _check_against_sentencepiece(tokenizer: Any, model: Path) -> None:
    import sentencepiece

    original = sentencepiece.SentencePieceProcessor(model_file=str(model))
    for text in _PROBES:
        if tokenizer(text, add_special_tokens=False)["input_ids"] != original.encode(text):
            raise Refusal(
                f"Once converted, {model} gives other ids than SentencePiece does for {text!r}. "
                "Set model.tokenizer to a folder with a tokenizer.json."
            )
