"""tiktoken.model and tokenizer.model, against the libraries that they were made for."""

import base64
import io
import json
import logging
import random
from importlib.resources import files

import pytest
import tokenizers
from llguidance import LLMatcher

from framework.engine.matcher import Vocabulary
from framework.errors import CheckpointError
from framework.frontend.model import find_tokenizer
from framework.frontend.tokenizer import Tokenizer
from framework.tokenizer_files.bpe import byte_spellings
from framework.tokenizer_files.tiktoken_file import MOONSHOT_WORDS

sentencepiece, tiktoken = map(pytest.importorskip, ("sentencepiece", "tiktoken"))

PROSE = files("framework.measure").joinpath("sample.txt").read_text()
ODDITIES = [
    *("  two  spaces ", "\n\n\tline\r\n", "中文字符和English混排", "HTTPServer's I'LL", "1234567"),
    *("naïve ελληνικά 🙂", "    ", "aaaaaaa", "<tag>", "a<tag>b", "\x00", "e\u0301"),
]
KIMI = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}


def texts():
    rng, words = random.Random(0), [*PROSE.split(" ")[:60], *ODDITIES * 3, " ", " "]
    return [PROSE, *ODDITIES, *("".join(rng.choices(words, k=8)) for _ in range(300))]


def write(folder, name, data, **settings):
    (folder / name).write_bytes(data)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def ranks():
    """Learnt over whole lines, so that tokens span the places where words must be cut."""
    learner, spellings = tokenizers.Tokenizer(tokenizers.models.BPE()), byte_spellings()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=list(spellings.values()), show_progress=False
    )
    lines = (text.encode().decode("latin-1").translate(spellings) for text in texts()[1:])
    learner.train_from_iterator(lines, trainer)
    byte_of = {spelling: byte for byte, spelling in spellings.items()}
    return {bytes(map(byte_of.get, token)): id for token, id in learner.get_vocab().items()}


def tiktoken_file(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), id) for token, id in ranks.items())


def sentencepiece_file(**changes):
    options = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"allow_whitespace_only_pieces": True, "num_threads": 1, "character_coverage": 0.98}
    model, lines = io.BytesIO(), iter([*PROSE.splitlines(), *texts()[1:100]])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, **options | changes
    )
    return model.getvalue()


def test_tiktoken(tmp_path, ranks):
    special = {"[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 9, "<think>": len(ranks) + 20}
    added = {id: {"content": text, "special": text != "<think>"} for text, id in special.items()}
    settings = KIMI | {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    ours = Tokenizer(write(tmp_path, "tiktoken.model", tiktoken_file(ranks), **settings))
    theirs = tiktoken.Encoding(
        "test", pat_str=MOONSHOT_WORDS, mergeable_ranks=ranks, special_tokens=special
    )
    for text in (*texts(), "<think> a<|im_end|>b [EOS]"):
        ids = ours.encode(text, True)
        assert ids == theirs.encode(text, allowed_special="all"), text
        assert b"".join(map(ours.token_bytes, ids)) == text.encode()
    assert ours.eos_id == special["[EOS]"]
    assert ours.decode(list(special.values()), skip_special_tokens=True) == "<think>"
    assert_grammars_work(tmp_path, ours)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"add_dummy_prefix": False, "user_defined_symbols": ["<tag>", "\n\n", "▁▁", "▁▁▁"]},
    ],
)
def test_sentencepiece(tmp_path, changes):
    data = sentencepiece_file(**changes)
    ours = Tokenizer(write(tmp_path, "tokenizer.model", data))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=data)
    for text in texts():
        ids = ours.encode(text, True)
        assert ids == theirs.encode(text, add_bos=True), text
        assert ours.decode(ids, skip_special_tokens=True) == text
    assert ours.strips_first_space == changes.get("add_dummy_prefix", True)
    assert_grammars_work(tmp_path, ours)


@pytest.mark.parametrize("legacy", [True, False])
def test_added_tokens_keep_their_ids_and_legacy_puts_a_space_after_them(tmp_path, legacy):
    write(tmp_path, "tokenizer.model", sentencepiece_file(), legacy=legacy, add_bos_token=False)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|end|>": 707}))
    ours = Tokenizer(tmp_path)
    first, *rest = ours.encode("<|end|>the", True)
    assert first == 707 and b"".join(map(ours.token_bytes, rest)) == b" " * legacy + b"the"


def assert_grammars_work(folder, tokenizer):
    vocabulary = Vocabulary(folder / "tokenizer.json", 1200)
    mask = vocabulary.mask(LLMatcher(vocabulary.tokenizer, LLMatcher.grammar_from_regex(" the")))
    allowed = {tokenizer.token_bytes(id) for id in range(1200) if mask[id // 8] >> id % 8 & 1}
    assert allowed and all(b" the".startswith(spelling) for spelling in allowed)


def test_a_file_whose_rules_we_lack_leaves_token_ids_and_says_why(tmp_path_factory, ranks, caplog):
    for name, data, cause in (
        ("tiktoken.model", tiktoken_file(ranks), "does not name Kimi's tokenizer"),
        ("tokenizer.model", b"IQ== 0\n", "is a tiktoken file"),
        ("tokenizer.model", sentencepiece_file(model_type="char"), "not of the type BPE"),
        ("tokenizer.model", sentencepiece_file(normalization_rule_name="nfkc"), "by nfkc"),
    ):
        with caplog.at_level(logging.WARNING):
            assert find_tokenizer(write(tmp_path_factory.mktemp("files"), name, data)) is None
        assert cause in caplog.text


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model"])
@pytest.mark.parametrize("data", [b"", b"version https://git-lfs\noid sha256:12\n", b"QQ== 7\n"])
def test_a_damaged_file_is_named(tmp_path, name, data):
    with pytest.raises(CheckpointError, match=f"{name} is not a tokenizer"):
        find_tokenizer(write(tmp_path, name, data, **KIMI))
