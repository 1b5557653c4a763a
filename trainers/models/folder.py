"""Finding a pretrained model's files, on disk or on the Hub."""

from pathlib import Path

from manyhead.conf.errors import Refusal
from manyhead.records.files import read_json

WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


def fetch(name: str, revision: str | None, weights: bool) -> Path:
    """The folder itself, or a Hub model's snapshot, which is named after its commit."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    def download(*patterns: str) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))

    try:
        folder = download("config.json", "generation_config.json")
        for pattern in ("model*.safetensors*", "pytorch_model*.bin*") if weights else ():
            if any(download(pattern).glob(pattern)):
                break
    except Exception as error:  # the client's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(
            f"model.pretrained={name} is no folder, and the Hub does not serve it: {cause} "
            "Check the name, set HF_TOKEN for a private model, or give a folder."
        ) from error
    return folder


def weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                shards = [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise Refusal(f"{index} is no index of shards ({error}). Copy or download it again.") from error
            if missing := [shard.name for shard in shards if not shard.is_file()]:
                raise Refusal(f"{index} lists shards that are missing: {', '.join(missing)}. Copy them there.")
            return shards
    raise Refusal(
        f"{folder} holds no weights: neither {' nor '.join(WEIGHT_NAMES)}, nor an index of shards. "
        "Add them, or set model.from_scratch=true to use only its config and tokenizer."
    )
