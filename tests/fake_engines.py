"""Stand-ins for vLLM and SGLang, with a plain transformers model behind their routes.

The requests and replies follow the sources of vLLM 0.36 and SGLang 1.0.1, faults included. vLLM
refuses a name that it does not list, and takes penalties from the checkpoint. SGLang checks no
name, runs an adapter only as `base:adapter` or `lora_path`, and lists a longer context than its
KV pool may hold. "old sglang" is one from before `return_token_ids`, which it ignores.
"""

import threading
from contextlib import contextmanager

import torch
import transformers
from fake_api import error, serving

PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@contextmanager
def engine(kind, folder, name=None, context=512, port=0, listed=True, adapters=None, pool=None):
    """Serve the model in `folder`, greedily. Without `listed`, a gateway hides the GET routes.

    `adapters` has, by each one's name, the folder of the model that it makes.
    """
    name, adapters = name or str(folder), adapters or {}
    served = _Engine(kind, {name: folder, **adapters}, min(context, pool or context))
    owner = {"owned_by": kind.split()[-1]}
    root = str(folder) if kind == "vllm" else name
    cards = [{"id": name, "root": root, "max_model_len": context, **owner}]
    cards += [{"id": own, "root": str(at), "parent": name, **owner} for own, at in adapters.items()]
    get, told = "/get_" if kind == "old sglang" else "/", {}
    if kind != "vllm":
        told[f"{get}model_info"] = {"model_path": str(folder), "weight_version": "default"}
        told[f"{get}server_info"] = {"max_req_input_len": served.context - 6}
    with serving(served.reply, port, *((cards, told) if listed else ())) as server:
        server.ran, server.told = served.ran, told
        yield server


class _Engine:
    def __init__(self, kind, folders, context):
        self.kind, self.context, self.base = kind, context, next(iter(folders))
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.models = {name: load(folder) for name, folder in folders.items()}
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folders[self.base])
        self.ran = []  # the ids of each prompt and its answer
        self._turn = threading.Lock()

    def reply(self, request):
        with self._turn, torch.inference_mode():
            self.model = self.models.get(self._name(request))
            if self.model is None:
                return error(404 if self.kind == "vllm" else 400, "The model does not exist")
            if request.path == "/tokenize":
                return {"count": len(self._ids(request.body))}
            if request.path == "/generate" and self.kind != "vllm":
                return self._native(request.body)
            if request.path in ("/v1/completions", "/v1/chat/completions"):
                return self._openai(request.body)
        return error(404, "Not Found")

    def _name(self, request):
        name = request.body.get("model", "")
        if self.kind == "vllm":
            return name
        adapter = name.partition(":")[2] if name != self.base and "/v1" in request.path else None
        return adapter or request.body.get("lora_path") or self.base

    def _log_p(self, ids):
        return self.model(torch.tensor([ids])).logits[0].log_softmax(dim=1)

    def _ids(self, body):
        if "messages" in body:
            variables = body.get("chat_template_kwargs", {})
            return self.tokenizer.apply_chat_template(
                body["messages"], add_generation_prompt=True, return_dict=False, **variables
            )
        prompt = body.get("prompt") or body.get("input_ids") or body["text"]
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def _native(self, body):
        ids, start = self._ids(body), body["logprob_start_len"]
        if len(ids) > self.context - (6 if self.kind == "sglang" else 7):
            return error(400, "Input length exceeds the maximum allowed length")
        log_p, last = self._log_p(ids), self.model.config.vocab_size - 1
        own = [None] + [log_p[at - 1, ids[at]].item() for at in range(start + 1, len(ids))]
        listed = [token if token < last else 0 for token in ids[start:]]
        found = {"input_token_logprobs": [[*pair, None] for pair in zip(own, listed, strict=True)]}
        if count := body["top_logprobs_num"]:
            values, tokens = (part.tolist() for part in log_p[start:-1].topk(count))
            found["input_top_logprobs"] = [None] + [
                [[*pair, None] for pair in zip(*row, strict=True)]
                for row in zip(values, tokens, strict=True)
            ]
        return {"text": "", "meta_info": found}

    def _openai(self, body):
        prompt, is_chat = self._ids(body), "messages" in body
        limit = body.get("max_tokens", self.context - len(prompt))
        if len(prompt) + limit > self.context or (body.get("top_k") == 0 and self.kind != "vllm"):
            return error(400, "This request is too long, or its top_k is not valid")
        answer, text, finish, stop = self._generate(prompt, limit, body)
        self.ran.append((prompt, answer))
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        choice["finish_reason"] = finish
        if body.get("logprobs") and not is_chat:
            log_p = self._log_p(prompt + answer)[len(prompt) - 1 : -1].amax(dim=1)
            choice["logprobs"] = {"token_logprobs": log_p.tolist()}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(answer)}
        reply = {"model": body["model"], "choices": [choice], "usage": usage}
        if self.kind == "vllm":
            choice["stop_reason"] = stop if isinstance(stop, str) else None
            if "prompt_logprobs" in body:
                choice["prompt_logprobs"] = self._prompt_logprobs(prompt, body["prompt_logprobs"])
            if body.get("return_token_ids"):
                choice["token_ids"] = answer
                (reply if is_chat else choice)["prompt_token_ids"] = prompt
        else:
            choice["matched_stop"] = stop
            if body.get("return_token_ids") and self.kind == "sglang":
                choice["response_token_ids" if is_chat else "token_ids"] = answer
                choice["prompt_token_ids"] = prompt
        return reply

    def _generate(self, prompt, limit, body):
        """The ids hold the end token and a stop text, and the text holds neither."""
        answer, text = [], ""
        shipped = self.model.generation_config.to_dict() if self.kind == "vllm" else {}
        is_penalized = any(
            body.get(name, shipped.get(name)) not in (None, none)
            for name, none in PENALTIES.items()
        )
        while len(answer) < limit:
            log_p = self._log_p(prompt + answer)[-1]
            log_p[answer] -= 100 * is_penalized
            answer.append(int(log_p.argmax()))
            if answer[-1] == self.tokenizer.eos_token_id:
                return answer, text, "stop", answer[-1]
            skip = body.get("skip_special_tokens", True)
            text = self.tokenizer.decode(answer, skip_special_tokens=skip)
            for stop in body.get("stop", ()):
                if stop in text:
                    return answer, text.partition(stop)[0], "stop", stop
        return answer, text, "length", None

    def _prompt_logprobs(self, ids, count):
        positions = [None]
        for token, row in zip(ids[1:], self._log_p(ids), strict=False):
            shown = [token, *row.topk(count).indices.tolist()]
            positions.append(
                {n: {"logprob": row[n].item(), "rank": int((row >= row[n]).sum())} for n in shown}
            )
        return positions
