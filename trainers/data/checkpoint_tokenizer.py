"""The tokenizer of a folder or Hub repository. Where it names a class of its own, a stock one reads its files."""

from collections.abc import Iterable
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
        config = _stand_in_config(name, model_settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, config=config, trust_remote_code=False
        )
        if isinstance(tokenizer, transformers.LlamaTokenizer) and _is_only_sentencepiece(folder):
            tokenizer = _checked_llama(tokenizer, folder, settings)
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


def _stand_in_config(name: str, model_settings: dict[str, Any]) -> Any | None:
    """For a model type that the library does not know: it would read config.json as another's, and warn."""
    if model_settings.get("model_type") in transformers.CONFIG_MAPPING:
        return None
    config = transformers.PreTrainedConfig()
    config.name_or_path = name
    config.update({key: model_settings[key] for key in ("model_type", "tokenizer_class") if key in model_settings})
    return config


def _is_only_sentencepiece(folder: Path) -> bool:
    return (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists()


def _checked_llama(stock: Any, folder: Path, settings: dict[str, Any]) -> Any:
    """The stock class takes only the vocabulary from tokenizer.model, and loses a text's first space."""
    adds_space = settings.get("add_prefix_space") is not False
    if adds_space and settings.get("legacy") is not False:
        return _from_sentencepiece(folder, settings, **stock.special_tokens_map)
    # The checkpoint asks for the class's own way with the first space, so only the rest must agree.
    _check_against_sentencepiece(stock, folder, [text.lstrip() for text in _PROBES], adds_space)
    return stock


def _from_sentencepiece(folder: Path, settings: dict[str, Any], **special_tokens: str) -> Any:
    add_bos = settings.get("add_bos_token", True)  # as Llama's class and its copies do
    tokenizer = transformers.TokenizersBackend.from_pretrained(
        folder, add_bos_token=add_bos, legacy=True, **special_tokens
    )
    _check_against_sentencepiece(tokenizer, folder, _PROBES)
    return tokenizer


def _with_stock_class(folder: Path, settings: dict[str, Any], name: str) -> Any:
    if (folder / "tokenizer.json").exists():
        return transformers.TokenizersBackend.from_pretrained(folder)
    if (folder / "tokenizer.model").exists():
        return _from_sentencepiece(folder, settings)
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return transformers.GPT2Tokenizer.from_pretrained(folder)
    raise Refusal(
        f"The tokenizer of {name} needs its own code, which is never run. "
        "Set model.tokenizer to a folder with tokenizer.json, tokenizer.model, or vocab.json and merges.txt."
    )


def _check_against_sentencepiece(tokenizer: Any, folder: Path, texts: Iterable[str], adds_space: bool = True) -> None:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    model = folder / "tokenizer.model"
    rules = sentencepiece_model_pb2.ModelProto.FromString(model.read_bytes())  # type: ignore[attr-defined]
    rules.normalizer_spec.add_dummy_prefix &= adds_space
    original = SentencePieceProcessor(model_proto=rules.SerializeToString())
    for text in texts:
        if tokenizer(text, add_special_tokens=False)["input_ids"] != original.encode(text):
            raise Refusal(
                f"Once converted, {model} gives other ids than SentencePiece does for {text!r}. "
                "Set model.tokenizer to a folder with a tokenizer.json."
            )
