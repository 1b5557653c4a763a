"""Conversations to ids and labels, where only the answers are targets."""

import datetime
import re
from collections.abc import Callable
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from manyhead.conf.errors import Refusal, did_you_mean
from manyhead.trainers.data.plain import PlainEncoder, without_ending
from manyhead.trainers.data.rows import Conversation, Turn
from manyhead.trainers.data.sample import IGNORED
from manyhead.trainers.data.tokenizer import Tokenizer, copy_of_backend, names_of_specials, with_exact_specials

NAMED_TEMPLATES = ("auto", "tokenizer", "none")

# Unicode keeps these code points for a program's own use, so they are not in anyone's text.
_OPEN, _CLOSE, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2"
_TODAY = datetime.date(2025, 1, 1)  # some templates write the date, which must not change the samples


def own_template(setting: str) -> str | None:
    """The Jinja text that `data.template` holds or points to."""
    if setting in NAMED_TEMPLATES:
        return None
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise Refusal(
            f"data.template={setting} is not {', '.join(NAMED_TEMPLATES)}, Jinja text or a UTF-8 file that can be read."
            + did_you_mean(setting, NAMED_TEMPLATES)
        ) from None


def encode_bare(conversation: Conversation, plain: PlainEncoder) -> tuple[list[int], list[int]]:
    """Skywork's format: prompt and answer are tokenised apart, with nothing between them."""
    ids: list[int] = []
    labels: list[int] = []
    waiting: list[str] = []
    for turn in conversation.turns:
        if turn.role != "assistant":
            waiting.append(turn.content)
            continue
        prompt, answer = plain.ids("\n".join(waiting), plain.without_eos(turn.content))
        if not ids:
            prompt = plain.with_bos(prompt)
        answer.append(plain.eos)
        ids += prompt + answer
        labels += [IGNORED] * len(prompt) + (answer if turn.is_answer else [IGNORED] * len(answer))
        waiting = []
    return ids, labels


class ChatTemplate:
    """Renders with any Jinja chat template, and finds the answers in the result by marking them."""

    def __init__(self, tokenizer: Tokenizer, template: str, special_tokens: bool = False) -> None:
        self._tokenizer, self._template, self._special_tokens = tokenizer, template, special_tokens
        backend = copy_of_backend(tokenizer)
        self._backend = with_exact_specials(backend) if special_tokens else backend
        self._special = names_of_specials(self._backend)
        self._backend_for_breaks = _blind_to_breaks(self._backend)
        probe = self._render([Turn("user", _OPEN), Turn("assistant", _CLOSE)], "data.template")
        if _OPEN not in probe or _CLOSE not in probe:
            raise Refusal(
                "data.template leaves out the question or the answer. "
                "It must write the `content` of each item of `messages`, as a transformers chat template does."
            )
        follower = self._special.match(probe.rpartition(_CLOSE)[2].lstrip())
        self.end_of_turn: str = follower[0] if follower else tokenizer.eos_token
        self._ending = re.compile(rf"\s*{re.escape(self.end_of_turn)}")

    def encode(self, conversation: Conversation) -> tuple[list[int], list[int]]:
        turns = [Turn(turn.role, self._content(turn), turn.is_answer) for turn in conversation.turns]
        text, answers = self._with_endings(*self._find_answers(turns, conversation.where))
        backend = self._backend_for_breaks if _BREAK in text else self._backend
        (encoding,) = backend.encode_batch([text], add_special_tokens=False)
        ids, labels = encoding.ids, []
        for id_, (start, stop) in zip(ids, encoding.offsets, strict=True):
            while len(answers) > 1 and start >= answers[0].stop:
                del answers[0]
            labels.append(id_ if answers and stop > answers[0].start else IGNORED)
        return ids, labels

    def _content(self, turn: Turn) -> str:
        if not self._special_tokens:
            return self._defused(turn.content)
        if turn.role != "assistant":
            return turn.content
        return without_ending(without_ending(turn.content, self._tokenizer.eos_token), self.end_of_turn)  # added later

    def _defused(self, content: str) -> str:
        """With a break inside whatever would be taken for a special token."""
        return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], content)

    def _find_answers(self, turns: list[Turn], where: str) -> tuple[str, list[range]]:
        text = self._render(turns, where)
        indices = [index for index, turn in enumerate(turns) if turn.is_answer]
        for mark in (_mark_outside_spaces, _mark_inside_spaces):  # the second is for templates that trim
            *parts, rest = self._render(_marked(turns, mark), where).split(_CLOSE)
            if len(parts) == len(indices) and "".join([*parts, rest]).replace(_OPEN, "") == text:
                break
        else:
            raise Refusal(f"{where}: the chat template drops or rewrites an answer. Set another data.template.")
        answers, at = [], 0
        for index, part in zip(indices, parts, strict=True):
            stop = at + len(part.replace(_OPEN, ""))
            if _OPEN in part:
                start = at + part.index(_OPEN)
            else:  # the template has taken the answer apart, as those for reasoning models do
                prompt = self._render(turns[:index], where, add_generation_prompt=True)
                start = next((i for i, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b), len(prompt))
            if not at <= start <= stop or (start == at and _OPEN not in part):
                raise Refusal(f"{where}: the chat template hides where an answer begins. Set another data.template.")
            answers.append(range(start, stop))
            at = stop
        return text, answers

    def _with_endings(self, text: str, answers: list[range]) -> tuple[str, list[range]]:
        """Each answer takes in its end of turn, added where the template has none. The last one ends with EOS."""
        result, ended, at = "", [], 0
        for answer in answers:
            result += text[at : answer.start]
            ending = self._ending.match(text, answer.stop)
            at = ending.end() if ending else answer.stop
            whole = text[answer.start : at] + ("" if ending else self.end_of_turn)
            if answer is answers[-1] and self.end_of_turn != self._tokenizer.eos_token:
                whole += self._tokenizer.eos_token
            ended.append(range(len(result), len(result) + len(whole)))
            result += whole
        return result, ended

    def _render(self, turns: list[Turn], where: str, add_generation_prompt: bool = False) -> str:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                strftime_now=_TODAY.strftime,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise Refusal(f"{where}: the chat template failed: {error}") from None


def _marked(turns: list[Turn], mark: Callable[[str], str]) -> list[Turn]:
    return [Turn(turn.role, mark(turn.content)) if turn.is_answer else turn for turn in turns]


def _mark_outside_spaces(content: str) -> str:
    return _OPEN + content + _CLOSE


def _mark_inside_spaces(content: str) -> str:
    core = content.strip()
    return content.replace(core, _OPEN + core + _CLOSE, 1) if core else _OPEN + _CLOSE


def _blind_to_breaks(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Special tokens are sought first and breaks removed afterwards, so a broken one is tokenised as text."""
    backend = with_exact_specials(backend)
    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *others])
    return backend
