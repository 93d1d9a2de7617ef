"""Token ids are those of the checkpoint's tokenizer.json, whatever class transformers builds."""

import json

import pytest
import tiny
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from wtv.engine.model.source import open_model
from wtv.engine.text.encoding import encode
from wtv.engine.text.prompts import PromptStyle
from wtv.options import ModelOptions
from wtv.problems.tokens import PROBLEM, TEMPLATE

REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "gpt2", "bert-base-uncased"]


def checkpoint_of(name):
    return open_model(name, ModelOptions(device="cpu"), head=False).checkpoint


def assert_same_ids(checkpoint, texts):
    saved = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    wanted = [encoding.ids for encoding in saved.encode_batch_fast(texts)]
    found = checkpoint.tokenizer(texts, return_attention_mask=False)["input_ids"]
    assert [text for text, a, b in zip(texts, found, wanted, strict=True) if a != b] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_omni_math(name, shared):
    with (shared / "problems" / "omni-math-rule.jsonl").open(encoding="utf-8") as file:
        texts = [row[key] for row in map(json.loads, file) for key in ("problem", "solution")]
    assert len(texts) == 2 * 2821
    checkpoint = checkpoint_of(name)
    saved = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    # Equal steps give equal ids, so the others take a sample. All texts take seconds a model.
    ours, theirs = (json.loads(t.to_str()) for t in (checkpoint.tokenizer.backend_tokenizer, saved))
    assert all(ours[step] == theirs[step] for step in ("normalizer", "pre_tokenizer", "model"))
    assert_same_ids(checkpoint, texts if "SmolLM2" in name else texts[::41])


def saved_as(class_name, core, folder):
    tiny.save_model(folder, "llama")
    core.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": class_name, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"unk_token": "<unk>"}))
    return checkpoint_of(folder)


def test_saved_dropout_is_switched_off(tmp_path):
    symbols = ["<unk>", "<s>", "</s>", "a", "aa"]
    core = Tokenizer(models.BPE({s: n for n, s in enumerate(symbols)}, [("a", "a")], dropout=0.5))
    tokenizer = saved_as("PreTrainedTokenizerFast", core, tmp_path).tokenizer
    assert tokenizer.tokenize("a" * 200) == ["aa"] * 100


def test_a_step_that_the_class_does_not_have(tmp_path):
    """As in SmolLM2. Without the split at digits, the two newlines would stay apart."""
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("Ċ", "Ċ")]))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    checkpoint = saved_as("GPT2Tokenizer", core, tmp_path)
    assert checkpoint.tokenizer.tokenize("a\n\n1.") == ["a", "ĊĊ", "1", "."]
    assert_same_ids(checkpoint, ["a\n\n1.", "a\n\nb"])


@pytest.mark.parametrize("normalized", [False, True])
def test_markers_behind_a_normalizer_that_the_class_does_not_have(normalized, tmp_path):
    """As in Llama 2, whose file puts a space before each text, and before some markers."""
    symbols = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    core.add_special_tokens([AddedToken(text, normalized=normalized) for text in symbols[:3]])
    checkpoint = saved_as("LlamaTokenizer", core, tmp_path)
    assert_same_ids(checkpoint, ["<s>Add 2.", "Add 2. </s>", " 1  2"])


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize(
    ("template", "asks_for_start"),
    [
        ("{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}", True),  # Gemma 4
        ("{% for m in messages %}<s>{{ m.content }}{% endfor %}", False),  # SmolLM2
        ("{% for m in messages %}[{{ m.content }}]{% endfor %}", False),
        ("{{ raise_exception('One turn only.') }}", False),
    ],
)
def test_raw_text_starts_as_a_whole_chat_does(template, asks_for_start, adds_start, tmp_path):
    folder = tiny.save_model(tmp_path, "llama", chat=template, adds_start=adds_start)
    tokenizer = checkpoint_of(folder).tokenizer
    tokens = encode(tokenizer, PromptStyle("raw").render(tokenizer, ["1+1"]))
    start = ["<s>"] if asks_for_start or adds_start else []
    assert tokenizer.convert_ids_to_tokens(tokens[0].tolist()) == [*start, "1", "+", "1"]
    assert tokens.role.tolist() == [TEMPLATE] * len(start) + [PROBLEM] * 3
