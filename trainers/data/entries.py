"""From an entry of `data.path` to stores of checked tokens, through the cache."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from manyhead.conf.errors import Refusal
from manyhead.conf.schema import BUILTIN, HUB_DATASET, Config
from manyhead.records.files import read_json, write_json
from manyhead.records.fingerprints import digest, fingerprint
from manyhead.trainers.data.builtin import builtin_file
from manyhead.trainers.data.cache import build_once
from manyhead.trainers.data.encoding import Encoder
from manyhead.trainers.data.files import expand, format_of
from manyhead.trainers.data.hub import hub_file
from manyhead.trainers.data.megatron import check_pair
from manyhead.trainers.data.prepared import FORMAT_VERSION, Store
from manyhead.trainers.data.tokenizer import Tokenizer, tokenizer_fingerprint
from manyhead.trainers.data.tokenizing import Findings, kind_of, tokenize_files

_DESCRIPTION = "store.json"


@dataclass(frozen=True)
class Loaded:
    name: str
    store: Store
    findings: Findings


def files_of(entry: str, cache_dir: Path) -> list[Path]:
    if entry.startswith(BUILTIN):
        return [builtin_file(entry, cache_dir)]
    return [hub_file(entry, cache_dir)] if entry.startswith(HUB_DATASET) else expand(entry)


class Loader:
    def __init__(self, cfg: Config, tokenizer: Tokenizer | None, cache_dir: Path) -> None:
        self._cfg, self._cache_dir = cfg, cache_dir
        self.encoder = Encoder(tokenizer, cfg.data.template, cfg.train.seq_len, cfg.data.special_tokens)

    def kinds(self, files: list[Path]) -> set[str]:
        indices, others = _by_format(files)
        return {*(["text"] if indices else []), *([kind_of(others, self._cfg.data)] if others else [])}

    def load(self, entry: str, files: list[Path]) -> list[Loaded]:
        """One store for each Megatron pair, and one for all the other files."""
        indices, others = _by_format(files)
        return [*map(self._megatron, indices), *([self._tokenized(entry, others)] if others else [])]

    def _megatron(self, index: Path) -> Loaded:
        pair = [index.with_suffix(".bin"), index]
        store, findings = self._cached(pair, None, lambda folder, content: check_pair(index, folder, content))
        return Loaded(str(index.with_suffix("")), replace(store, tokens=str(pair[0])), findings)

    def _tokenized(self, entry: str, files: list[Path]) -> Loaded:
        data = self._cfg.data
        kind = kind_of(files, data)
        settings = {
            "formats": [format_of(file) for file in files],
            "columns": data.columns,
            "max_row_mib": data.max_row_mib,
            "tokenizer": None if kind == "token rows" else self._tokenizer_fingerprint,
            "special_tokens": kind != "token rows" and data.special_tokens,
            "template": (self.encoder.own_template or data.template) if kind == "SFT rows" else None,
            "seq_len": None if kind == "text" else self._cfg.train.seq_len,
        }
        store, findings = self._cached(files, settings, lambda to, _: tokenize_files(files, to, self.encoder, data))
        return Loaded(entry, store, findings)

    @cached_property
    def _tokenizer_fingerprint(self) -> str:
        return tokenizer_fingerprint(self.encoder.tokenizer)

    def _cached(
        self, files: list[Path], settings: object, make: Callable[[Path, str], tuple[Store, Findings]]
    ) -> tuple[Store, Findings]:
        content = fingerprint(files, self._cache_dir)

        def build(folder: Path) -> None:
            store, findings = make(folder, content)
            if fingerprint(files, self._cache_dir) != content:
                raise Refusal(f"{files[0]} or a file beside it changed while it was read. Wait until it is complete.")
            description = {"store": asdict(store), "findings": asdict(findings), "files": list(map(str, files))}
            write_json(folder / _DESCRIPTION, description)

        folder = build_once(self._cache_dir / f"tokens-v{FORMAT_VERSION}" / digest([content, settings])[:32], build)
        description = read_json(folder / _DESCRIPTION)
        findings = Findings(**description["findings"])
        for then, now in zip(description["files"], files, strict=True):  # the files may have moved since
            if f"{findings.largest_id_at},".startswith(f"{then},"):
                findings.largest_id_at = f"{now}{findings.largest_id_at.removeprefix(then)}"
                break
        return Store(**description["store"]).inside(folder), findings


def _by_format(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Megatron indices, and the files that have yet to be tokenised."""
    return [file for file in files if file.suffix == ".idx"], [file for file in files if format_of(file) != "megatron"]
