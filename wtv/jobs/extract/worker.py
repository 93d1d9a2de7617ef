"""One worker's part of an extraction: a problem's way from the file's table to the dump."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from wtv.engine.capture import capture
from wtv.engine.forward.scheduler import Scheduler, schedule
from wtv.engine.model.loading import Model, dtype_name
from wtv.engine.model.source import ModelSource
from wtv.engine.tuning.products import fast_products
from wtv.jobs.distributed import Workers
from wtv.jobs.extract.options import Request
from wtv.jobs.extract.output import Output
from wtv.jobs.extract.plan import dump_layout, tokenize_and_load
from wtv.jobs.intervention import Intervention, applied, replayed
from wtv.layers import is_part
from wtv.messages import log
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens


def run(request: Request, source: ModelSource, workers: Workers) -> list[dict[str, Any]]:
    """Every worker calls this. The first gets a record of each group's work."""
    source.options = workers.place(source.options)
    with Output(request.out, request.overwrite, workers) as output:
        request = request.on_day(output.first_day(request.style.day))
        # Each row of the file becomes a prompt, with its response if it has one, and then ids.
        sequences, model = tokenize_and_load(request, source)
        with fast_products(model):  # layers are found by running a few tokens
            layers = model.anatomy.select(request.layers, model.device)
        intervention = _intervention(sequences.problems, model)
        # That fixes every shape, so the whole file is laid out now, or an earlier one taken up.
        layout = dump_layout(request, source, sequences, layers, intervention)
        problems = output.unfinished_share(layout)

        way: dict[str, str | None] = {"path": None, "blocks": None}
        with output.writing(problems) as write:
            if len(problems):
                # The scheduler packs problems into batches. `capture` runs one, and pools each
                # layer as it appears. A thread writes the rows while the next batch runs.
                job = partial(capture, model, request.pools if workers.reports else [])
                hooks = applied(intervention, model, head=False)
                with hooks, _scheduled(request, model, sequences.tokens, layers) as scheduler:
                    way = _announce(scheduler, model)
                    for captured in scheduler.map(job, problems, layout.problem_bytes):
                        write(captured)
                        del captured  # or its buffers would last through the next batch
        return output.finish(way)


def _intervention(problems: Problems, model: Model) -> Intervention | None:
    """The steering or ablation behind the answers, if this is the model that gave them."""
    if "response" not in problems.roles:
        return None
    return replayed(problems.table, model.name, model.fingerprint)


def _scheduled(
    request: Request, model: Model, tokens: Tokens, layers: list[str]
) -> AbstractContextManager[Scheduler]:
    # Compiled blocks would be compiled anew for the hooks of every batch.
    compiles = request.compile and not any(map(is_part, layers))
    return schedule(
        model,
        tokens,
        layers,
        batch_tokens=request.batch_tokens,
        pack=request.pack,
        compile=compiles,
    )


def _announce(scheduler: Scheduler, model: Model) -> dict[str, str | None]:
    log.info(
        f"Running {scheduler.path.name} batches of up to {scheduler.budget:,} tokens "
        f"through {scheduler.blocks} blocks on {model.device}, in {dtype_name(model.dtype)}."
    )
    return {"path": scheduler.path.name, "blocks": scheduler.blocks}
