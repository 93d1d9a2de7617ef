"""Checkpoints as labs have them, through the public functions alone."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import wtv

peft = pytest.importorskip("peft")


def save_adapter(base, folder, auto=transformers.AutoModelForCausalLM, **settings):
    """A LoRA adapter that is far from zero. Returns the merged model's trunk."""
    torch.manual_seed(1)
    targets = {"target_modules": ["q_proj", "v_proj", "down_proj"], "init_lora_weights": False}
    plain = auto.from_pretrained(base, attn_implementation="eager")
    model = peft.get_peft_model(plain, peft.LoraConfig(r=4, **targets | settings))
    model.save_pretrained(folder)
    return model.merge_and_unload().base_model.eval()


def identity(path):
    with wtv.open(path) as dump:
        return dump.attrs["identity"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub: `files[name, revision]` is a folder, fetched file by file."""
    files = {}

    def download(name, filename, revision=None, **_):
        revision = revision or "main"
        source = files[name, revision] / filename
        if not source.exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        target = tmp_path / "cache" / name / revision / filename
        target.parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(source, target))

    for auto in ("AutoConfig", "AutoTokenizer", "AutoModel", "AutoModelForCausalLM"):
        real = getattr(transformers, auto).from_pretrained

        def from_pretrained(name, revision=None, real=real, **options):
            return real(files.get((name, revision), name), **options)

        monkeypatch.setattr(getattr(transformers, auto), "from_pretrained", from_pretrained)
    monkeypatch.setattr("wtv.engine.model.files.hf_hub_download", download)
    return files


@pytest.mark.parametrize("form", ["beside the weights", "a folder", "a hub name", "on the trunk"])
def test_an_adapter_gives_the_merged_models_states(form, llama, tmp_path, extract, out, request):
    extract(llama)
    plain = identity(out)
    name = folder = tmp_path / "tuned"
    if form == "beside the weights":
        shutil.copytree(llama, folder)
    auto = transformers.AutoModel if form == "on the trunk" else transformers.AutoModelForCausalLM
    merged = save_adapter(llama, folder, auto)
    if form == "a hub name":
        name = "lab/tuned"
        request.getfixturevalue("hub")[name, "main"] = folder
    extract(name)
    assert tiny.worst_error(out, merged) < 1e-4
    assert tiny.worst_error(out, tiny.plain_model(llama)) > 0.1
    assert identity(out)["weights"] != plain["weights"]


def test_an_adapters_settings_are_in_the_fingerprint(llama, tmp_path, extract):
    save_adapter(llama, tmp_path / "a")
    extract(tmp_path / "a")
    save_adapter(llama, tmp_path / "a", lora_alpha=99)
    with pytest.raises(wtv.WtvError, match="the adapter"):
        extract(tmp_path / "a", overwrite=False)


def test_in_16_bits_an_adapter_is_applied_without_merging(llama, tmp_path, extract, out):
    merged = save_adapter(llama, tmp_path / "a")
    extract(tmp_path / "a", dtype="float16", layers="0")
    assert tiny.worst_error(out, merged) < 0.05 < tiny.worst_error(out, tiny.plain_model(llama))


def test_an_adapter_without_peft_is_refused(llama, tmp_path, extract, monkeypatch):
    folder = shutil.copytree(llama, tmp_path / "m")
    save_adapter(llama, folder)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(wtv.WtvError, match=r"adapter.*pip install '\.\[adapters\]'"):
        extract(folder)


def test_an_adapter_whose_weights_fit_no_layer_is_refused(llama, tmp_path, extract):
    save_adapter(llama, tmp_path / "a")
    file = tmp_path / "a" / "adapter_model.safetensors"
    save_file({k.replace("layers.1", "layers.7"): v for k, v in load_file(file).items()}, file)
    with pytest.raises(wtv.WtvError, match="does not fit its base model"):
        extract(tmp_path / "a")


def test_an_adapter_that_added_tokens(llama, tmp_path, extract, out):
    tokenizer = tiny.tokenizer(tiny.CHAT)
    tokenizer.add_tokens(["<step>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, attn_implementation="eager")
    model.resize_token_embeddings(264)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(tmp_path / "a", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "a")
    extract(tmp_path / "a", ["1 <step> 2"])
    assert tiny.worst_error(out, tuned.merge_and_unload().base_model) < 1e-4


def test_weights_on_a_hub_are_fetched_before_they_are_hashed(llama, tmp_path, hub):
    other = tiny.save_model(tmp_path / "other", "llama", chat=tiny.CHAT, seed=1)
    hub.update({("lab/m", "main"): llama, ("lab/m", "step2"): other})
    options = {"model": "lab/m", "out": tmp_path / "a.jsonl", "max_new_tokens": 2, "device": "cpu"}
    wtv.solve(["1+1"], **options)
    assert wtv.solve(["1+1", "2+2"], **options)["answers"] == 2
    with pytest.raises(wtv.WtvError, match="weights"):
        wtv.solve(["1+1", "2+2"], revision="step2", **options)


def test_a_folder_without_weights_has_no_fingerprint(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(wtv.WtvError, match="holds no weights"):
        wtv.solve(["1+1"], model=folder, out=tmp_path / "a.jsonl")


def with_quantization(llama, folder, settings):
    shutil.copytree(llama, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def test_quantization_is_part_of_the_identity(llama, tmp_path, extract, out):
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8], "dequantize": True}
    folder = with_quantization(llama, tmp_path / "m", settings)
    weights, exact = load_file(folder / "model.safetensors"), tiny.plain_model(llama)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        blocks = [size // 8 for size in weights[name].shape]
        weights[f"{name}_scale_inv"] = torch.full(blocks, 0.25)
        exact.get_parameter(name.removeprefix("model.")).data = weights[name].float() / 4
    save_file(weights, folder / "model.safetensors")
    extract(folder)
    assert identity(out)["quantization"] == "fp8"
    assert tiny.worst_error(out, exact) < 1e-4


def test_an_unknown_quantization_is_refused(llama, tmp_path, extract):
    with pytest.raises(wtv.WtvError, match="quantized by novel"):
        extract(with_quantization(llama, tmp_path / "m", {"quant_method": "novel"}))


@pytest.fixture(scope="module")
def mistral3(tmp_path_factory):
    """Mistral's current form: a model that also reads images, with tekken.json as its tokenizer."""
    common = pytest.importorskip("mistral_common")
    folder = tmp_path_factory.mktemp("mistral3")
    tekken = json.loads((Path(common.__file__).parent / "data" / "tekken_240718.json").read_bytes())
    tekken["config"]["default_vocab_size"] = 1400
    (folder / "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:400]}))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config=tiny.config("mistral", vocab_size=1400).to_dict(),
        vision_config={"model_type": "pixtral", "num_attention_heads": 2, **vision},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_mistral3_with_its_own_tokenizer(mistral3, tmp_path):
    problem, answers, states = "What is 12 + 30?", tmp_path / "a.jsonl", tmp_path / "a.h5"
    own = transformers.AutoTokenizer.from_pretrained(mistral3)
    assert type(own).__name__ == "MistralCommonBackend"
    prompt = own.apply_chat_template([{"role": "user", "content": problem}])["input_ids"]
    plain = transformers.AutoModelForImageTextToText.from_pretrained(mistral3)
    expected = plain.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0]

    options = {"model": mistral3, "device": "cpu"}
    wtv.solve([problem], out=answers, max_new_tokens=5, instruction="", **options)
    wtv.extract(answers, out=states, **options)
    with wtv.open(states) as dump:
        assert dump.token_ids(0).tolist() == expected.tolist()

    scores = wtv.memorization([problem], out=tmp_path / "s.jsonl", completion_tokens=0, **options)
    ids = torch.tensor([own.encode(problem)])
    assert np.isclose(scores["loss"][0], plain(input_ids=ids, labels=ids).loss.item(), atol=1e-4)
