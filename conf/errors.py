"""The one exception that stands for bad config, input or machine."""

import difflib
from collections.abc import Iterable


class Refusal(Exception):
    """Ends a command with exit code 2 and no traceback. Each problem names its cause and its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"  - {problem}" for problem in self.problems)])


def refuse_any(problems: Iterable[str]) -> None:
    if distinct := dict.fromkeys(problems):
        raise Refusal(*distinct)


def did_you_mean(word: str, known: Iterable[str], closeness: float = 0.6) -> str:
    """A sentence to append to a problem, or nothing where no spelling is near."""
    nearest = difflib.get_close_matches(word.lower() if word.isupper() else word, list(known), n=1, cutoff=closeness)
    return f" Did you mean {nearest[0]}?" if nearest else ""
