import io
import json
from pydoc_data.topics import topics

import pytest


@pytest.fixture(scope="session")
def english():
    return "".join(topics.values())[:30_000]


@pytest.fixture(scope="session")
def skywork_folder(tmp_path_factory, english):
    """A SentencePiece model with Llama's settings, behind a class whose code must never run."""
    import sentencepiece

    folder, model = tmp_path_factory.mktemp("skywork"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*english.splitlines(), *["天工大模型，你好。"] * 50]),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "custom.py").write_text("raise SystemExit('code from the checkpoint ran')")
    config = {"model_type": "skywork", "auto_map": {"AutoConfig": "custom.SkyworkConfig"}}
    (folder / "config.json").write_text(json.dumps(config))
    special = {"__type": "AddedToken", "lstrip": False, "rstrip": False, "normalized": True, "single_word": False}
    settings = {
        "tokenizer_class": "SkyworkTokenizer",
        "auto_map": {"AutoTokenizer": ["custom.SkyworkTokenizer", None]},
        "bos_token": {**special, "content": "<s>"},
        "eos_token": {**special, "content": "</s>"},
        "unk_token": {**special, "content": "<unk>"},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def aquila_folder(tmp_path_factory, english):
    """GPT-2's two files, in a checkpoint whose model_type transformers does not know."""
    from tokenizers import ByteLevelBPETokenizer

    folder, trained = tmp_path_factory.mktemp("aquila"), ByteLevelBPETokenizer()
    trained.train_from_iterator([english], vocab_size=600, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(folder))
    (folder / "custom.py").write_text("raise SystemExit('code from the checkpoint ran')")
    config = {"model_type": "aquila", "auto_map": {"AutoConfig": "custom.AquilaConfig"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
