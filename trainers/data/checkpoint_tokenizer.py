"""The tokenizer of a folder or a Hub repository."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer


def read_tokenizer(name: str, revision: str | None) -> Any | None:
    if Path(name).is_dir() and not any(Path(name, file).exists() for file in ("tokenizer.json", "vocab.json")):
        return None
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
