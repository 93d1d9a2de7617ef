"""`wtv-extract` and `wtv info`, as users call them."""

import json
import shutil

import h5py
import pytest
import tiny
from safetensors.torch import load_file, save_file

import wtv

ROWS = [
    {"problem": "1+1", "answer": "007", "domain": ["a", "b"], "a/b": 1.5, ".": None},
    {"problem": "2+2", "answer": "None", "domain": [], "a/b": 2.0, ".": {"k": "\0"}},
]


@pytest.fixture
def problems(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return tmp_path / "in.jsonl"


def test_extract_then_info(cli, problems, llama, out):
    result = cli("extract", problems, "--model", llama, "--out", out, "--layers", "0,-1", "--json")
    (record,) = json.loads(result.stdout)
    assert (record["problems"], record["tokens"], record["path"]) == (2, 44, "packed")
    assert result.stderr.index("kB of states") < result.stderr.index("tokens/s")
    with h5py.File(out) as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == ("wtv-dump", 1)
        assert {pool: list(file["states"][pool]) for pool in file["states"]} == {
            "last": ["0", "2"],
            "mean": ["0", "2"],
        }
    with wtv.open(out) as dump:
        assert dump.problems.to_dict("records") == ROWS
    (info,) = json.loads(cli("info", out, "--verify", "--json").stdout)
    assert (info["done"], info["layers"], info["verified"]) == (2, "0, 2", True)
    assert str(llama) in cli("info", out).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", "3"], "no layer '3'. The layers are: embed, 0-2, final"),
        (["--layers", "2-1"], "no layer '2-1'"),
        (["--layers", "-4"], "no layer '-4'"),
        (["--pool", "max"], "--pool takes"),
        (["--pool", "response_mean"], "need an answers file"),
        (["--window", "4", "--system", "x"], "--window cuts a corpus"),
        (["--window", "400"], "fewer than one --window"),
        (["--template", "absent.txt"], "Cannot read the template"),
        (["--model", "./absent/folder/here"], "no such folder"),
    ],
)
def test_bad_options(options, message, cli, problems, llama, out):
    result = cli("extract", problems, "--model", llama, "--out", out, *options, fails=True)
    assert message in result.stderr
    assert list(out.parent.iterdir()) == [problems]


def test_other_files_are_never_replaced(cli, problems, llama, out):
    out.write_text("notes")
    assert (
        "--overwrite" in cli("extract", problems, "--model", llama, "--out", out, fails=True).stderr
    )
    assert out.read_text() == "notes"
    cli("extract", problems, "--model", llama, "--out", problems, "--overwrite", fails=True)
    assert problems.read_text().count("\n") == 2


def test_missing_weights_are_never_random(llama, tmp_path, extract):
    folder = shutil.copytree(llama, tmp_path / "m")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(wtv.WtvError, match="lacks weights .*up_proj"):
        extract(folder)


def test_missing_tokenizer(tmp_path, extract):
    folder = tiny.save_model(tmp_path / "m", "gpt2")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(wtv.WtvError, match="tokenizer"):
        extract(folder)


def test_remote_code_runs_only_on_request(llama, tmp_path, extract, out, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder, mark = shutil.copytree(llama, tmp_path / "m"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open({str(mark)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(wtv.WtvError, match="--trust-remote-code"):
        extract(folder)
    assert not mark.exists()
    extract(folder, trust_remote_code=True)
    assert mark.exists()
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4
