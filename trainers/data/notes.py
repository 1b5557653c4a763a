"""A few lines that let a person see that the data was understood."""

import itertools

import numpy as np

from manyhead.trainers.data.entries import Loaded
from manyhead.trainers.data.files import passed_over
from manyhead.trainers.data.sample import IGNORED, Sample
from manyhead.trainers.data.tokenizer import Tokenizer

_MOST_STORES = 8
_MOST_STRETCHES = 6
_MOST_CHARACTERS = 240


def describe_stores(loaded: list[Loaded]) -> list[str]:
    """Whatever was dropped or cut is always said; the plain ones only while they are few."""
    shown = [item for number, item in enumerate(loaded) if number < _MOST_STORES or item.findings.counts]
    rest = [f"... and {len(loaded) - len(shown)} more"] if len(shown) < len(loaded) else []
    return [*map(_describe_store, shown), *rest]


def describe_passed_over(entries: list[str]) -> list[str]:
    return [
        f"{entry}: not read as data: {', '.join(file.name for file in files[:3])}"
        + (f" and {len(files) - 3} more" if len(files) > 3 else "")
        for entry in entries
        if (files := passed_over(entry))
    ]


def describe_sample(sample: Sample, tokenizer: Tokenizer | None) -> str:
    """Decoded, on one line, with its targets between ⟦ and ⟧."""
    tokens, is_target = sample.inputs.copy(), np.append(False, sample.targets != IGNORED)
    tokens = np.append(tokens, IGNORED)
    tokens[is_target] = sample.targets[is_target[1:]]
    pairs = [(int(token), bool(marked)) for token, marked in zip(tokens, is_target, strict=True) if token != IGNORED]
    stretches = []
    for marked, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
        ids = [token for token, _ in group]
        text = _shortened(" ".join(map(str, ids)) if tokenizer is None else _escaped(tokenizer.decode(ids)))
        stretches.append(f"⟦{text}⟧" if marked else text)
    return "".join(stretches[:_MOST_STRETCHES]) + " …" * (len(stretches) > _MOST_STRETCHES)


def _describe_store(loaded: Loaded) -> str:
    store, findings = loaded.store, loaded.findings
    things = findings.kind if store.has_rows else "documents"
    remarks = [f"{store.count:,} {things.removesuffix('s' * (store.count == 1))}, {store.length:,} tokens"]
    remarks += findings.layouts
    remarks += [f"{count:,} {remark}" for remark, count in findings.counts.items()]
    if findings.columns_unused:
        remarks.append(f"unused columns: {_shortened(_escaped(', '.join(findings.columns_unused)))}")
    return f"{loaded.name}: {'; '.join(remarks)}"


def _escaped(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"
