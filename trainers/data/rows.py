"""What a row means: a document, ready tokens or a conversation, whatever its fields are called."""

import json
import math
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from manyhead.conf.errors import Refusal, did_you_mean
from manyhead.trainers.data.readers import JSON, Document, Row
from manyhead.trainers.data.sample import IGNORED


@dataclass(frozen=True)
class Shape:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        return self.required + self.optional


TOKENS = Shape(("input_ids",), ("labels", "attention_mask"))
MESSAGES = Shape(("messages",), ("system",))
SHAREGPT = Shape(("conversations",), ("system",))
INSTRUCTION = Shape(("instruction", "output"), ("input", "system", "history"))
COMPLETION = Shape(("prompt", "completion"))
TEXT = Shape(("text",))
SHAPES = (TOKENS, MESSAGES, SHAREGPT, INSTRUCTION, COMPLETION, TEXT)  # the first that fits wins
FIELDS = tuple(dict.fromkeys(field for shape in SHAPES for field in shape.fields))

_MOST_UNUSED = 100  # every row can bring new keys
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot"], "assistant"),
    **dict.fromkeys(["tool", "observation"], "tool"),
}


@dataclass(frozen=True)
class TokenRow:
    where: str
    ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    is_answer: bool = False


@dataclass(frozen=True)
class Conversation:
    where: str
    turns: list[Turn]
    is_completion: bool = False  # plain prompt/completion text, which its author has laid out already


Example = Document | TokenRow | Conversation


class RowParser:
    """Parses rows, and remembers which columns it met and which it used."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        for field in columns.keys() - FIELDS:
            hint = did_you_mean(field, FIELDS) or f" They are {', '.join(FIELDS)}."
            raise Refusal(f"data.columns maps our fields to the file's, and {field} is not one of ours.{hint}")
        taken = {_plain(name) for name in columns.values()}
        self._names = {field: field for field in FIELDS if field not in taken} | dict(columns)
        self._shapes = sorted(SHAPES, key=lambda shape: -len(columns.keys() & shape.fields))
        self.fields_used: set[str] = set()
        self.columns_unused: set[str] = set()
        self.remarks = Counter[str]()

    def parse(self, row: Row) -> Example:
        if not isinstance(row.fields, dict):
            raise Refusal(f'{row.where}: a row must be an object such as {{"text": ...}}, not {_show(row.fields)}.')
        if _is_whole_table(row.fields):
            raise Refusal(f'{row.where}: this is a whole table, not a row. In pandas, use to_json(orient="records").')
        keys = _find_keys(row.fields, self._names, row.where)
        values = {field: _Value(row.fields[key], row.where, key) for field, key in keys.items()}
        present = {field for field, value in values.items() if not value.is_missing}
        shape = next((shape for shape in self._shapes if present.issuperset(shape.required)), None)
        if shape is None:
            raise self._fits_no_shape(row, set(keys), present)
        used = keys.keys() & shape.fields
        self.fields_used |= used
        if len(self.columns_unused) < _MOST_UNUSED:
            unused = row.fields.keys() - {keys[field] for field in used}
            self.columns_unused.update(key for key in unused if row.fields[key] is not None)
        if row.remark:
            self.remarks[row.remark] += 1
        return _example(shape, {field: values[field] for field in used & present}, row.where)

    def _fits_no_shape(self, row: Row, found: set[str], present: set[str]) -> Refusal:
        has = f"The row has {', '.join(list(row.fields)[:20]) or 'no fields'}."
        nearest = max(self._shapes, key=lambda shape: len(found.intersection(shape.required)))
        if found.isdisjoint(nearest.required):
            wanted = ["/".join(self._names.get(field, field) for field in shape.required) for shape in self._shapes]
            return Refusal(
                f"{row.where}: found none of the fields {', '.join(wanted)}. {has} "
                "Map other names as in data.columns.text=content. In a table, the header must be the first row."
            )
        field = next(field for field in nearest.required if field not in present)
        name = self._names.get(field, field)
        if field in found:
            return Refusal(f"{row.where}, field {name}: it is null. Give it a value, or remove the row.")
        return Refusal(
            f"{row.where}, field {name}: it is missing. {has} Mend the row, or name the field in data.columns.{field}."
        )


@dataclass(frozen=True)
class _Value:
    """A field's value, which can say where it is wrong."""

    raw: Any
    where: str
    name: str

    @property
    def is_missing(self) -> bool:
        return self.raw is None or (isinstance(self.raw, float) and math.isnan(self.raw))

    def refusal(self, problem: str) -> Refusal:
        return Refusal(f"{self.where}, field {self.name}: {problem}. Mend or remove the row.")

    def text(self) -> str:
        if isinstance(self.raw, bool):
            return json.dumps(self.raw)
        if self.is_missing or not isinstance(self.raw, str | int | float | Decimal):
            raise self.refusal(f"expected text, not {_show(self.raw)}")
        text = str(self.raw)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.refusal(f"{text[error.start]!a} is half of a character") from None
        return text

    def as_list(self) -> list[Any]:
        value = self.raw
        if isinstance(value, str):  # a table's cell holds a list as JSON
            try:
                value = JSON.decode(value or "[]")
            except (ValueError, RecursionError):
                problem = f"a list in a cell must be JSON, as json.dumps writes it, not {_show(value)}"
                raise self.refusal(problem) from None
        if not isinstance(value, list):
            raise self.refusal(f"expected a list, not {_show(value)}")
        return value

    def items(self) -> list["_Value"]:
        return [_Value(item, self.where, f"{self.name}[{index}]") for index, item in enumerate(self.as_list())]

    def member(self, *names: str) -> "_Value":
        if not isinstance(self.raw, dict):
            raise self.refusal(f"expected an object with role and content, not {_show(self.raw)}")
        key = next(iter(_find_keys(self.raw, {name: name for name in names}, self.where).values()), names[0])
        return _Value(self.raw.get(key), self.where, f"{self.name}.{key}")

    def token_ids(self, also: int = 0) -> list[int]:
        ids = self.as_list()
        for id_ in ids:
            if type(id_) is not int or not (0 <= id_ < 2**31 or id_ == also):
                raise self.refusal(f"{_show(id_)} is not a token id")
        return ids


def _is_whole_table(fields: dict[str, Any]) -> bool:
    """As pandas writes one by default: for each column, an object keyed by row number."""
    return bool(fields) and all(
        isinstance(column, dict) and column and all(str(key).isdigit() for key in column) for column in fields.values()
    )


def _example(shape: Shape, values: dict[str, _Value], where: str) -> Example:
    if shape is TEXT:
        return Document(where, [values["text"].text()])
    if shape is TOKENS:
        return _token_row(values, where)
    if shape is COMPLETION:
        prompt, completion = values["prompt"], values["completion"]
        context = [Turn(turn.role, turn.content) for turn in _text_or_turns(prompt, "user")]
        return Conversation(where, context + _text_or_turns(completion, "assistant"), not isinstance(prompt.raw, list))
    system = values["system"].text() if "system" in values else ""
    turns = [Turn("system", system)] if system else []
    if shape is INSTRUCTION:
        return Conversation(where, turns + _instruction_turns(values))
    listed = values[shape.required[0]]
    spoken = [_turn(message) for message in listed.items()]
    turns = spoken if spoken[:1] == turns else turns + spoken  # some files hold the system prompt in both places
    if not any(turn.role == "assistant" for turn in turns):
        raise listed.refusal("no turn is the assistant's, so there is no answer to learn")
    return Conversation(where, turns)


def _token_row(values: dict[str, _Value], where: str) -> TokenRow:
    ids = values["input_ids"].token_ids()
    labels = values["labels"].token_ids(also=IGNORED) if "labels" in values else ids
    if len(labels) != len(ids):
        raise values["labels"].refusal(f"there are {len(labels)} labels for {len(ids)} input_ids")
    if "attention_mask" not in values:
        return TokenRow(where, ids, labels)
    mask = values["attention_mask"].as_list()
    start = mask.index(1) if 1 in mask else 0
    unpadded = slice(start, start + len(mask) - mask.count(0))
    if len(mask) != len(ids) or any(flag != 1 for flag in mask[unpadded]):
        raise values["attention_mask"].refusal(f"expected {len(ids)} ones, with zeros only at either end")
    return TokenRow(where, ids[unpadded], labels[unpadded])


def _instruction_turns(values: dict[str, _Value]) -> list[Turn]:
    turns = []
    for exchange in values["history"].items() if "history" in values else []:
        if len(pair := exchange.items()) != 2:
            raise exchange.refusal("expected a question and its answer")
        turns += [Turn("user", pair[0].text()), Turn("assistant", pair[1].text(), is_answer=True)]
    prompt = values["instruction"].text()
    if "input" in values and (extra := values["input"].text()):
        prompt += f"\n{extra}"
    return [*turns, Turn("user", prompt), Turn("assistant", values["output"].text(), is_answer=True)]


def _text_or_turns(value: _Value, role: str) -> list[Turn]:
    if isinstance(value.raw, list):
        return [_turn(message) for message in value.items()]
    return [Turn(role, value.text(), is_answer=role == "assistant")]


def _turn(message: _Value) -> Turn:
    speaker, content = message.member("role", "from"), message.member("content", "value")
    role = _ROLES.get(_plain(speaker.text()))
    if role is None:
        raise speaker.refusal(f"{_show(speaker.raw)} is none of {', '.join(_ROLES)}")
    if (extra := message.member("tool_calls")).raw or (extra := message.member("reasoning_content")).raw:
        raise extra.refusal("only a turn's content is read, so this must be written into it")
    parts = [part.member("text") for part in content.items()] if isinstance(content.raw, list) else [content]
    is_answer = role == "assistant" and message.member("weight").raw not in (0, "0.0")
    return Turn(role, "".join(part.text() for part in parts), is_answer)


def _find_keys(fields: Mapping[str, Any], names: Mapping[str, str], where: str) -> dict[str, str]:
    """For each of our fields, the key that holds it: the exact name, or else that name in another letter case."""
    spellings: dict[str, list[str]] = {}
    for key in fields:
        spellings.setdefault(_plain(key), []).append(key)
    keys = {}
    for field, name in names.items():
        match [name] if name in fields else spellings.get(_plain(name), []):
            case [key]:
                keys[field] = key
            case [first, second, *_]:
                raise Refusal(f"{where}: both {first} and {second} could be the field {name}. Rename one.")
    return keys


def _plain(name: str) -> str:
    return name.strip().casefold()


def _show(value: Any) -> str:
    return "null" if value is None else reprlib.repr(value)
