"""Which keys a query may see."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Visibility:
    """The earlier tokens of its own document, within the window."""

    length: int  # of a whole row
    documents: Tensor | None  # [rows, length]; None where each row is one document
    window: int | None

    @property
    def is_only_causal(self) -> bool:
        return self.documents is None and (self.window is None or self.window >= self.length)

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[rows or 1, 1, queries, keys], for tokens given by their places in the whole row."""
        visible = (keys <= queries[:, None])[None]
        if self.window:
            visible = visible & (keys > queries[:, None] - self.window)
        if self.documents is not None:
            visible = visible & (self.documents[:, queries, None] == self.documents[:, None, keys])
        return visible[:, None]
