"""`wtv.load_model` on a model that the user holds."""

import json

import accelerate
import pytest
import tiny
import torch
import transformers

import wtv

IDS = torch.arange(10, 30)[None]


@pytest.fixture
def module(llama):
    """As it is in the middle of training."""
    auto = transformers.AutoModelForCausalLM
    module = auto.from_pretrained(llama, attention_dropout=0.5).train()
    module.enable_input_require_grads()
    return module


def train(module):
    module(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()


def state_of(module, tokenizer):
    return (
        [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in module.modules()],
        [(w.requires_grad, w.grad is None, w.sum().item()) for w in module.parameters()],
        (module.config.to_dict(), module.config._attn_implementation),
        tokenizer.backend_tokenizer.to_str(),
    )


def test_jobs_give_the_saved_models_results_and_leave_the_module_as_it_was(
    module, llama, extract, out, tmp_path
):
    tokenizer = tiny.tokenizer(tiny.CHAT)
    before, answers = state_of(module, tokenizer), []
    model = wtv.load_model(module, tokenizer=tokenizer)
    assert extract(model)["path"] == "packed"
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4
    for name, each in (("a.jsonl", model), ("b.jsonl", llama)):
        wtv.solve(["1+1"], model=each, out=tmp_path / name, max_new_tokens=5, device="cpu")
        answers.append(json.loads((tmp_path / name).read_bytes())["model_token_ids"])
    assert answers[0] == answers[1] and state_of(module, tokenizer) == before
    assert model.module.lm_head.weight.data_ptr() == module.lm_head.weight.data_ptr()


@pytest.mark.parametrize("change", ["training", "a cast", "a setting"])
def test_its_identity_follows_it(change, module, extract, out, tmp_path):
    model = wtv.load_model(module, tokenizer=tiny.tokenizer())
    extract(model)
    again = wtv.load_model(torch.compile(module), tokenizer=tiny.tokenizer())
    assert extract(again, overwrite=False)["problems"] == 0
    if change == "training":
        train(module)
    elif change == "a cast":
        module.lm_head.bfloat16().float()
    else:
        module.config.is_edited = True
    with pytest.raises(wtv.WtvError, match="differs in the model's weights"):
        extract(model, overwrite=False)
    extract(model)
    module.save_pretrained(tmp_path / "now")
    assert tiny.worst_error(out, tiny.plain_model(tmp_path / "now")) < 1e-4


def test_an_adapter_counts_only_while_it_is_on(module, llama, extract, out):
    peft = pytest.importorskip("peft")
    settings = {"target_modules": ["q_proj"], "init_lora_weights": False, "lora_dropout": 0.5}
    tuned = peft.get_peft_model(module, peft.LoraConfig(**settings))
    model = wtv.load_model(tuned, tokenizer=tiny.tokenizer())
    with tuned.disable_adapter():
        extract(model)
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4
    with pytest.raises(wtv.WtvError, match="differs in the model's weights"):
        extract(model, overwrite=False)
    extract(model)
    module.disable_input_require_grads()
    assert tiny.worst_error(out, tuned.merge_and_unload().model.eval()) < 1e-4


def test_mixed_precision_training_does_not_round_the_logits(module):
    trained = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(module)
    accelerate.state.AcceleratorState._reset_state(True)
    logits = wtv.load_model(trained, tokenizer=tiny.tokenizer()).module(IDS).logits
    assert not torch.equal(logits, logits.bfloat16().float())
    logits = trained(IDS).logits
    assert torch.equal(logits, logits.bfloat16().float())


def test_refusals(module, llama, extract):
    tokenizer = tiny.tokenizer()
    for model, options, cause in [
        (module, {}, "needs its transformers tokenizer"),
        (
            module,
            {"tokenizer": tokenizer, "dtype": "float16"},
            "takes no revision, device or dtype",
        ),
        (torch.nn.Linear(2, 2), {"tokenizer": tokenizer}, "not Linear"),
        (llama, {"tokenizer": tokenizer}, "is for a model in memory"),
    ]:
        with pytest.raises(wtv.WtvError, match=cause):
            wtv.load_model(model, **options)
    with pytest.raises(wtv.WtvError, match="wtv.load_model"):
        extract(module)
