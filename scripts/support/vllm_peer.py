"""Time vLLM's greedy answers, for the generation benchmark.

It runs as a script in vLLM's own environment, and does not import wtv. The engine stays in this
process, where it has no server to share the cores with.
"""

import json
import os
import sys
import time
from pathlib import Path

SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def main(job_file: str, out: str) -> None:
    job = json.loads(Path(job_file).read_text(encoding="utf-8"))
    os.environ.update(SETTINGS | dict(os.environ))
    import torch
    import vllm

    clock = getattr(time, job["clock"])
    start = clock()
    engine = vllm.LLM(
        job["model"],
        dtype=job["dtype"],
        max_model_len=max(map(len, job["prompts"])) + job["limit"] + 1,
        enforce_eager=job["eager"],
        generation_config="vllm",
    )

    def answer(prompts: list[list[int]], limit: int) -> list[list[int]]:
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=limit, stop_token_ids=job["end_ids"], detokenize=False
        )
        made = engine.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
        return [[n for n in row.outputs[0].token_ids if n not in job["end_ids"]] for row in made]

    answer([job["prompts"][0][-4:]], 2)  # too short to leave a prefix in its cache
    ready = clock()
    answers = answer(job["prompts"], job["limit"])
    timing = {"start_up": ready - start, "seconds": clock() - ready, "answers": answers}
    Path(out).write_text(json.dumps(timing), encoding="utf-8")
    took = f"{timing['seconds']:.1f} s on {torch.get_num_threads()} threads"
    print(f"vLLM {vllm.__version__} made {sum(map(len, answers)):,} tokens in {took}.", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
