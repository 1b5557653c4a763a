import copy

import pytest
from tokenizers import AddedToken, normalizers

from manyhead.trainers.data import plain
from tests.trainers.data.helpers import BOS, EOS, Run, byte_tokenizer, document, jsonl, row

PAD = 258


@pytest.mark.parametrize("ending", ["", "<|eos|>", "<|eos|>\n"])
def test_laid_out_rows_are_counted_and_read_as_tokens_on_request(tmp_path, ending):
    rows = [{"prompt": "<|bos|>Q<|pad|>", "completion": f"A{ending}"}, {"prompt": "R", "completion": "B"}]
    path, ordinary = jsonl(tmp_path / "a.jsonl", rows), row([BOS, *b"R"], [*b"B", EOS])
    as_text, as_tokens = Run(tmp_path, path), Run(tmp_path, path, special_tokens=True)  # from one cache
    assert as_text.rows() == [row([BOS, *b"<|bos|>Q<|pad|>"], [*f"A{ending}".encode(), EOS]), ordinary]
    assert as_tokens.rows() == [row([BOS, *b"Q", PAD], [*b"A", EOS]), ordinary]
    assert "1 with the name of a special token, read as text (see data.special_tokens)" in as_text.notes
    assert "1 with the name of a special token, read as that token" in as_tokens.notes


def test_a_chat_template_does_not_end_an_answer_twice(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"instruction": "Q<|pad|>", "output": "A<|eos|>"}])
    expected = row([BOS, *b"user: Q", PAD, *b"\nassistant: "], [*b"A", EOS])
    assert Run(tmp_path, path, special_tokens=True).rows() == [expected]


def test_a_document_in_many_pieces_is_counted_once_and_keeps_its_tokens_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "PIECE", 300)
    (path := tmp_path / "a.txt").write_text("<|bos|>" + "a<|pad|>" * 999 + "<|eos|>\n")
    as_text = Run(tmp_path, path)
    assert as_text.stream() == document(path.read_text())
    assert "; 1 with the name of a special token" in as_text.notes
    assert Run(tmp_path, path, special_tokens=True).stream() == [BOS, *[*b"a", PAD] * 999, EOS]


@pytest.mark.parametrize("template", ["none", "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_a_token_is_found_though_the_tokenizer_would_normalise_its_name(tmp_path, template):
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend("_")  # as Llama's older files have it
    tokenizer.add_tokens([AddedToken("<|sep|>", normalized=True, special=True)])
    path = jsonl(tmp_path / "a.jsonl", [{"instruction": "a<|sep|>b", "output": "c"}])
    run = Run(tmp_path, path, tokenizer=tokenizer, template=template, special_tokens=True)
    assert [token for token in run.stream() if token >= BOS] == [BOS, PAD + 1, EOS]
