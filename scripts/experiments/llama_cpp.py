"""Run solve, the judge and embeddings against a real llama.cpp server, beside a local run.

    python -m scripts.experiments.llama_cpp /path/to/llama-server

It converts SmolLM2-135M-Instruct to GGUF in float32 with the `gguf` package, and serves it on
loopback with one thread. It prints each check, and ends with status 1 if any has failed.
"""

import argparse
import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import wtv
from scripts.support import thinking
from scripts.support.servers import Check, agree, is_healthy, report, rows_of, solved

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
PROBLEMS = [
    {"problem": "What is 12 + 30?", "answer": "42"},
    {"problem": "Tom has 7 hats and buys 5 more. How many has he now?", "answer": "12"},
    {"problem": "Solve $2x = 18$. Déjà vu: is x = 9?", "answer": "9"},
]
TOO_LONG = {"problem": "Add 1 and 2. " * CONTEXT, "answer": "3"}


def convert(folder: Path, weights: Path, path: Path) -> None:
    """Write a Llama checkpoint with a byte-level tokenizer as GGUF."""
    config = json.loads((folder / "config.json").read_text())
    blocks, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(blocks)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if text in special else kinds.NORMAL for text in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, blocks)
    head_width = config["hidden_size"] // heads
    for name, tensor in load_file(weights / "model.safetensors").items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours within a head, and transformers its two halves.
            halves = values.reshape(-1, 2, head_width // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(command: list[Any], *options: Any) -> Iterator[dict[str, Any]]:
    """Yield the keywords that send a wtv function to the server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [str(word) for word in (*command, "--port", port, *options)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    raise SystemExit(f"This did not start: {' '.join(words)}")
                time.sleep(0.2)
            yield {"base_url": f"http://127.0.0.1:{port}/v1", "retries": 1}
        finally:
            server.terminate()


def check_answers(model: Any, place: dict[str, Any], work: Path) -> Iterator[Check]:
    out, remote = work / "answers.jsonl", {"model": "smol", **place}
    same = ("model_generation", "finish_reason", "prompt_tokens")
    local = solved(out, PROBLEMS, model=model)
    served = solved(out, [TOO_LONG, *PROBLEMS], temperature=0, **remote)
    yield "greedy answers equal the local ones", agree(local, served[1:], *same)
    yield "a prompt past the context fails alone", "context" in served[0]["error"]
    served = solved(out, PROBLEMS, temperature=1.5, top_k=1, **remote)
    yield "--top-k 1 is greedy", agree(local, served, *same)

    drawn = {"samples": 2, "temperature": 1.5, "top_p": 1.0, **remote}
    first, again = solved(out, PROBLEMS[:1], **drawn), solved(out, PROBLEMS[:1], **drawn)
    differ = first[0]["model_generation"] != first[1]["model_generation"]
    yield "samples differ, and their seeds repeat them", differ and agree(first, again, *same)

    raw = {"prompt": "raw", "instruction": "Answer:", "stop": ["."], "temperature": 0}
    local, served = (
        solved(out, PROBLEMS, model=model, **raw),
        solved(out, PROBLEMS, **raw, **remote),
    )
    yield "raw prompts with --stop equal the local ones", agree(local, served, *same)


def check_judge(model: Any, place: dict[str, Any], work: Path) -> Iterator[Check]:
    answers = [row | {"model_generation": "It is hard to say."} for row in PROBLEMS[:2]]
    options = {"judge_all": True, "max_new_tokens": 12, "temperature": 0, "workers": 1}
    wtv.grade(answers, out=work / "local.jsonl", judge=model, **options)
    wtv.grade(answers, out=work / "served.jsonl", judge="smol", **options, **place)
    local, served = rows_of(work / "local.jsonl"), rows_of(work / "served.jsonl")
    yield "the judge's reports equal the local ones", agree(local, served, "omni_judge")


def check_embeddings(model: Any, place: dict[str, Any], work: Path) -> Iterator[Check]:
    remote = {"model": "smol", "out": work / "served.h5", **place}
    refusal = ""
    try:
        wtv.extract([*PROBLEMS, TOO_LONG], **remote)
    except wtv.WtvError as error:
        refusal = str(error)
    yield "a text past the context fails alone", "No embedding for row 4:" in refusal
    (record,) = wtv.extract(PROBLEMS, **remote)
    yield "the other vectors are not bought again", record["tokens"] == 0
    wtv.extract(
        PROBLEMS, model=model, out=work / "local.h5", prompt="raw", layers="final", pool="last"
    )
    with wtv.open(work / "local.h5") as local, wtv.open(work / "served.h5") as served:
        ours, theirs = local.states("final", "last"), served.states("0", "mean")
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    yield f"embeddings equal the local states (cosine {cosines.min():.6f})", cosines.min() > 0.999


def check_replay(model: Any, place: dict[str, Any], work: Path, **options: Any) -> bool:
    """Whether answers from the server are extracted as the text that a local run has."""
    texts = []
    for source in ({"model": model}, {"model": "smol", **place}):
        solved(work / "answers.jsonl", PROBLEMS[:2], temperature=0, **source, **options)
        dump = work / "replay.h5"
        wtv.extract(work / "answers.jsonl", model=model, out=dump, layers="0", overwrite=True)
        with wtv.open(dump) as states:
            joined = states.tokens.groupby("problem")["text"].agg("".join)
        texts.append([{"text": text} for text in joined])
    return agree(*texts, "text")


def check_templates(folder: Path, command: list[Any], work: Path) -> Iterator[Check]:
    effort = "Effort: {{ reasoning_effort | default('medium') }}\n"
    cases: list[tuple[str, str, dict[str, Any]]] = [
        ("thinking off", thinking.WITH_A_SWITCH, {"template_args": {"enable_thinking": False}}),
        ("reasoning that the prompt opens", thinking.ALREADY_THINKING, {}),
        ("a reasoning effort", effort + thinking.WITH_A_SWITCH, {"reasoning_effort": "high"}),
    ]
    copy = shutil.copytree(folder, work / "model")
    for name, template, options in cases:
        (copy / "chat_template.jinja").write_text(template)
        model = wtv.load_model(copy, device="cpu")
        with serving(command, "--chat-template-file", copy / "chat_template.jinja") as place:
            is_same = check_replay(model, place, work, **options)
            counted = rows_of(work / "answers.jsonl")[0]["prompt_tokens"]
        with wtv.open(work / "replay.h5") as dump:
            replayed = (dump.roles[: dump.offsets[1]] != 2).sum()
        yield f"extraction repeats the server's text, with {name}", is_same and counted == replayed


def converted(server: Path, work: Path, tuned: Path | None = None) -> tuple[Path, list[Any]]:
    """The model's folder, and the command that serves it, or the weights in `tuned`."""
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    convert(folder, tuned or folder, work / "smol.gguf")
    command = [server, "--model", work / "smol.gguf", "--host", "127.0.0.1", "--offline"]
    command += ["--threads", 1, "--parallel", 1, "--ctx-size", CONTEXT]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
    return folder, command


def all_checks(server: Path, work: Path) -> Iterator[Check]:
    folder, command = converted(server, work)
    model = wtv.load_model(folder, device="cpu")
    with serving(command) as place:
        yield from check_answers(model, place, work)
        yield from check_judge(model, place, work)
    with serving(command, "--embeddings", "--pooling", "last") as place:
        yield from check_embeddings(model, place, work)
    del model
    yield from check_templates(folder, command, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the program llama-server")
    server = parser.parse_args().server
    subprocess.run([server, "--version"], check=True)
    with tempfile.TemporaryDirectory() as work:
        report(all_checks(server, Path(work)))


if __name__ == "__main__":
    main()
