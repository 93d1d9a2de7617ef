"""Checkpoints as labs have them, through the public functions alone."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import wtv
from scripts.support.offline import LLAMA_3_8B
from wtv.engine.model import placement
from wtv.engine.model.checkpoint import Checkpoint

peft = pytest.importorskip("peft")
GB = 10**9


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


def in_fp8(plain, folder, skipped):
    """A copy whose projections are quantized, but for `skipped`. Returns the same in float32."""
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8], "dequantize": True}
    with_quantization(plain, folder, settings | {"modules_to_not_convert": skipped})
    weights = load_file(folder / "model.safetensors")
    exact = dict(weights)
    for name in exact:
        if name.endswith("proj.weight") and not name.startswith(tuple(skipped)):
            weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
            blocks = [size // 8 for size in weights[name].shape]
            weights[f"{name}_scale_inv"] = torch.full(blocks, 0.25)
            exact[name] = weights[name].float() / 4
    save_file(weights, folder / "model.safetensors")
    unquantized = shutil.copytree(plain, folder.with_name("exact"))
    save_file(exact, unquantized / "model.safetensors")
    return tiny.plain_model(unquantized)


def test_quantization_is_part_of_the_identity(llama, tmp_path, extract, out):
    exact = in_fp8(llama, tmp_path / "m", ["model.layers.1.mlp"])
    extract(tmp_path / "m")
    assert identity(out)["quantization"] == "fp8"
    assert tiny.worst_error(out, exact) < 1e-4


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    """A model that also reads images, and whose causal class leaves that part out."""
    text = tiny.config("qwen3_5_text", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text.to_dict(), vision_config=vision)
    folder = tmp_path_factory.mktemp("qwen3_5")
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("model", ["llama", "qwen3_5"])
def test_layers_that_a_quantizer_skips_by_their_full_path(model, request, tmp_path, monkeypatch):
    """Only a GPU keeps FP8, so this one is made to. It loads the weights and runs nothing."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    def keep_fp8(quantizer, *_, **__):
        quantizer.quantization_config.dequantize = False

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", keep_fp8)
    trunk = "model" if model == "llama" else "model.language_model"
    skipped = [f"{trunk}.layers.1.mlp", "model.visual", "lm_head"]
    in_fp8(request.getfixturevalue(model), tmp_path / "m", skipped)
    loaded = wtv.load_model(tmp_path / "m", device="cpu", head=False).module
    blocks = loaded.get_submodule(f"{trunk}.layers")
    assert [block.mlp.up_proj.weight.itemsize for block in blocks[:2]] == [1, 4]


@pytest.mark.parametrize("auto", ["AutoModelForImageTextToText", "AutoModelForCausalLM"])
def test_an_adapter_on_either_class_of_a_model_that_reads_images(
    auto, qwen3_5, tmp_path, extract, out
):
    merged = save_adapter(qwen3_5, tmp_path / "a", getattr(transformers, auto))
    extract(tmp_path / "a")
    assert tiny.worst_error(out, merged) < 1e-4


@pytest.mark.parametrize("change", ["other weights", "one number", "two rows swapped"])
def test_weights_that_change_in_memory_are_another_model(change, llama, tmp_path, extract):
    model = wtv.load_model(llama, device="cpu")
    extract(model, ["1+1"])
    before = {name: tensor.clone() for name, tensor in model.module.state_dict().items()}
    weight = model.anatomy.blocks[1].mlp.up_proj.weight.data
    if change == "other weights":
        model.module.load_state_dict({name: tensor / 2 for name, tensor in before.items()})
    elif change == "one number":
        weight[3, 5] += 1e-3
    else:
        weight[[0, 1]] = weight[[1, 0]]
    with pytest.raises(wtv.WtvError, match="differs in the model's weights"):
        extract(model, ["1+1"], overwrite=False)
    model.module.load_state_dict(before)
    assert extract(model, ["1+1"], overwrite=False)["problems"] == 0


def test_a_revision_of_a_folder_is_refused(llama):
    with pytest.raises(wtv.WtvError, match="--revision .* is a folder"):
        wtv.load_model(llama, revision="step1000")


@pytest.fixture
def four_cards(monkeypatch):
    """Of 40 GB each. The driver counts what torch has cached as taken."""
    taken, cached = [0] * 4, [0] * 4
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: cached.__setitem__(slice(4), [0] * 4))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda n: (40 * GB - taken[n] - cached[n], 0))
    return taken, cached


def gigabytes_by_device(**sizes):
    """Where transformers puts a Llama of these sizes, in 16 bits."""
    from transformers.integrations.accelerate import _get_device_map

    with torch.device("meta"):
        config = tiny.config("llama", **LLAMA_3_8B | sizes)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    settings = placement.across_cards([0, 1, 2, 3], 2 * module.num_parameters())
    held = Counter()
    for name, device in _get_device_map(module, **settings, hf_quantizer=None).items():
        held[device] += sum(weight.nbytes for weight in module.get_submodule(name).parameters())
    return {device: size / GB for device, size in held.items()}


@pytest.mark.slow
def test_a_large_model_leaves_room_on_every_card(four_cards):
    held = gigabytes_by_device(hidden_size=5120, intermediate_size=27648, num_hidden_layers=64)
    assert sorted(held) == [0, 1, 2, 3] and sum(held.values()) > 60 and max(held.values()) < 19


@pytest.mark.slow
def test_a_second_model_takes_one_free_card_whatever_torch_has_cached(four_cards):
    taken, cached = four_cards
    taken[:], cached[:] = [16 * GB, 0, 0, 0], [23 * GB, 39 * GB, 39 * GB, 39 * GB]
    assert list(gigabytes_by_device()) == [1]


@pytest.mark.parametrize(("gigabytes", "cards"), [(29, 1), (32, 1), (33, 2), (45, 3)])
def test_a_model_stays_on_one_card_where_it_leaves_room(four_cards, gigabytes, cards):
    memory = placement.across_cards([0, 1, 2, 3], gigabytes * GB)["max_memory"]
    assert len(memory.keys() - {"cpu"}) == cards


def test_a_split_model_is_a_warning_with_the_servers_command(llama, monkeypatch, caplog):
    spread = {"a": 0, "b": 1, "c": 2}
    monkeypatch.setattr(transformers.LlamaForCausalLM, "hf_device_map", spread, raising=False)
    wtv.load_model(llama, device="cpu")
    assert f"vllm serve {llama} --tensor-parallel-size 4" in caplog.text


def dequantized_gigabytes(method, trusted=False, **sizes):
    config = tiny.config("llama", **LLAMA_3_8B | sizes)
    config.quantization_config = {"quant_method": method}
    checkpoint = Checkpoint("lab/m", config, None, Path(), trust_remote_code=trusted)
    auto = transformers.AutoModelForCausalLM
    size = placement.dequantized_bytes(auto, checkpoint, [0, 1, 2, 3], "auto", workers=1)
    return size and round(size / GB)


@pytest.mark.parametrize(
    ("method", "capability", "size"),
    [("fp8", (8, 0), 16), ("fp8", (9, 0), None), ("mxfp4", (9, 0), 16)],
)
def test_the_size_of_weights_that_a_card_dequantizes(
    method, capability, size, four_cards, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert dequantized_gigabytes(method) == size
    assert len(caplog.records) == bool(size)


def test_mxfp4_that_does_not_fit_dequantized(four_cards, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    large = {"num_hidden_layers": 2, "intermediate_size": 4_000_000}
    with pytest.raises(wtv.WtvError, match="needs 226 GB, and 160 GB .*`vllm serve lab/m"):
        dequantized_gigabytes("mxfp4", **large)
    assert dequantized_gigabytes("mxfp4", trusted=True, **large) is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mxfp4_loads_without_the_hub_and_keeps_its_routers(dtype, tmp_path, extract, out):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of E2M1; the fourth bit is the sign
    values = torch.cat([values, -values])
    settings = {"num_local_experts": 4, "num_hidden_layers": 2, "intermediate_size": 32}
    exact = tiny.save_model(tmp_path / "exact", "gpt_oss", **settings)
    folder = with_quantization(exact, tmp_path / "m", {"quant_method": "mxfp4"})
    weights, packed = (load_file(exact / "model.safetensors") for _ in range(2))
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        packed[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        weights[name] = (values[codes.long()].flatten(2) / 16).mT.contiguous()
    save_file(weights, exact / "model.safetensors")
    save_file(packed, folder / "model.safetensors")
    states = []
    for model in (exact, folder):
        assert extract(model, layers="final,1.router", dtype=dtype)["path"] == "packed"
        with wtv.open(out) as dump:
            states.append([dump.states(layer, "tokens") for layer in ("final", "1.router")])
    assert all(map(np.array_equal, *states))


@pytest.mark.parametrize("is_known", [False, True])
def test_a_file_that_the_unreachable_hub_may_have(is_known, llama, tmp_path, monkeypatch, caplog):
    commit, cache = "1" * 40, tmp_path / "models--lab--m"
    snapshot = shutil.copytree(llama, cache / "snapshots" / commit)
    (snapshot / "generation_config.json").unlink()
    if is_known:
        (cache / ".no_exist" / commit).mkdir(parents=True)
        (cache / ".no_exist" / commit / "generation_config.json").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert wtv.load_model("lab/m", revision=commit, device="cpu").checkpoint.revision == commit
    assert ("generation_config.json" in caplog.text) == (not is_known)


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
