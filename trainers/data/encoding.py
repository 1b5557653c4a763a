"""Parsed rows and pieces of text to the arrays that are stored."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from manyhead.conf.errors import Refusal
from manyhead.conf.schema import Data, Train
from manyhead.trainers.data.chat import ChatTemplate, encode_bare, own_template
from manyhead.trainers.data.plain import Piece, PlainEncoder
from manyhead.trainers.data.rows import Conversation, TokenRow
from manyhead.trainers.data.sample import IGNORED
from manyhead.trainers.data.tokenizer import Tokenizer

Item = Piece | TokenRow | Conversation


@dataclass
class Batch:
    ids: NDArray[Any] = field(default_factory=lambda: np.zeros(0))
    labels: NDArray[np.int32] | None = None
    ends: list[int] = field(default_factory=list)  # of documents or rows, as places in `ids`
    counts: Counter[str] = field(default_factory=Counter)
    layouts: set[str] = field(default_factory=set)
    largest_id: int = -1
    largest_id_at: str = ""

    def notice(self, ids: list[int], where: str) -> None:
        if (largest := max(ids, default=-1)) > self.largest_id:
            self.largest_id, self.largest_id_at = largest, where


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: str = Data.template,
        seq_len: int = Train.seq_len,
        special_tokens: bool = Data.special_tokens,
    ) -> None:
        self._tokenizer, self._setting, self._seq_len = tokenizer, template, seq_len
        self.own_template = own_template(template)
        self._special_tokens = special_tokens
        reading = "that token" if special_tokens else "text (see data.special_tokens)"
        self._names_special = f"with the name of a special token, read as {reading}"

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise Refusal("This data is not yet tokens, and there is no tokenizer. Set model.tokenizer.")
        if self._tokenizer.eos_token is None:
            raise Refusal("The tokenizer has no EOS to end documents and answers. Set eos_token in its config.")
        return self._tokenizer

    @cached_property
    def plain(self) -> PlainEncoder:
        return PlainEncoder(self.tokenizer, self._special_tokens)

    @cached_property
    def text_dtype(self) -> str:
        return "<u2" if max(self.tokenizer.get_vocab().values()) + 1 < 65500 else "<i4"  # as Megatron chooses

    @cached_property
    def chat(self) -> ChatTemplate | None:
        if self.own_template is not None:
            return ChatTemplate(self.tokenizer, self.own_template, self._special_tokens)
        if self._setting != "none" and self.tokenizer.chat_template:
            return ChatTemplate(self.tokenizer, self.tokenizer.get_chat_template(), self._special_tokens)
        if self._setting == "tokenizer":
            raise Refusal("data.template=tokenizer, but the tokenizer has no chat template. Give a Jinja file or none.")
        return None

    def encode(self, items: list[Item]) -> Batch:
        """The items are all of one kind."""
        if isinstance(items[0], Piece):
            return self._encode_text(cast(list[Piece], items))
        return self._encode_rows(cast(list[TokenRow | Conversation], items))

    def _encode_text(self, pieces: list[Piece]) -> Batch:
        batch = Batch()
        kept = [piece for piece in pieces if piece.context or not piece.is_last or piece.text.strip()]
        batch.counts["empty, and dropped"] = len(pieces) - len(kept)
        batch.counts[self._names_special] = sum(piece.names_special for piece in kept)
        stream: list[int] = []
        for piece, ids in zip(kept, self.plain.encode(kept), strict=True):
            batch.notice(ids, piece.where)
            stream += ids
            if piece.is_last:
                batch.ends.append(len(stream))
        batch.ids = np.array(stream, self.text_dtype)
        return batch

    def _encode_rows(self, rows: list[TokenRow | Conversation]) -> Batch:
        batch = Batch()
        all_ids: list[int] = []
        all_labels: list[int] = []
        for ids, labels in self._ids_and_labels(rows, batch):
            is_cut = _has_target(labels[self._seq_len :])
            if not _has_target(labels[1 : self._seq_len]):
                cause = f"no target within train.seq_len={self._seq_len}" if is_cut else "no target"
                batch.counts[f"dropped, having {cause}"] += 1
                continue
            batch.counts[f"truncated to train.seq_len={self._seq_len}"] += is_cut
            all_ids += ids[: self._seq_len]
            all_labels += labels[: self._seq_len]
            batch.ends.append(len(all_ids))
        batch.ids, batch.labels = np.array(all_ids, "<i4"), np.array(all_labels, "<i4")
        return batch

    def _ids_and_labels(
        self, rows: list[TokenRow | Conversation], batch: Batch
    ) -> Iterator[tuple[list[int], list[int]]]:
        for row in rows:
            if isinstance(row, TokenRow):
                batch.notice(row.ids, f"{row.where}, field input_ids")
                batch.notice(row.labels, f"{row.where}, field labels")
                yield row.ids, row.labels
                continue
            chat = None if row.is_completion and self._setting == "auto" else self.chat
            ids, labels = chat.encode(row) if chat else encode_bare(row, self.plain)
            batch.notice(ids, row.where)
            batch.layouts.add(self._describe(chat))
            batch.counts["with an empty prompt or answer"] += not all(turn.content.strip() for turn in row.turns)
            batch.counts[self._names_special] += any(self.plain.special.search(turn.content) for turn in row.turns)
            yield ids, labels

    def _describe(self, chat: ChatTemplate | None) -> str:
        if chat is None:
            return "no template (prompt, answer, EOS)"
        name = "the tokenizer's chat template" if self.own_template is None else "your template"
        if chat.end_of_turn == self.tokenizer.eos_token:
            return name
        return f"{name} (turns end with {chat.end_of_turn}, so EOS is added after the last)"


def _has_target(labels: list[int]) -> bool:
    return labels.count(IGNORED) < len(labels)
