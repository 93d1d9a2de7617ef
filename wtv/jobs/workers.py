"""A job on one worker or on many. With one, nothing here imports torch.

A job's code runs on the first worker alone, as if there were no others. They wait for the tasks
that it hands them through `share_out` and `on_every_worker`. A task travels by pickle, so it is a
function or a method, perhaps in a `partial`. Each worker puts its own copy of a model into it.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from wtv.engine.model.source import ModelSource, open_model
from wtv.errors import WorkerLost, WtvError, listing
from wtv.jobs.relay import Relay
from wtv.options import ModelOptions
from wtv.progress import progress

if TYPE_CHECKING:
    from wtv.jobs.distributed import Workers
    from wtv.jobs.handle.base import ModelHandle

Item = TypeVar("Item")
Made = TypeVar("Made")

_TASK, _RESULT, _FAILURE = range(3)  # what the first worker can tell the others
_team: "_Team | None" = None  # while this process is one of several in a job


def run_job(
    job: Callable[[], Made],
    models: Sequence["ModelHandle"] = (),
    gpus: int | None = None,
    tensor_parallel: int = 1,
) -> Made:
    """Run `job` with the workers that torchrun has started, or with `gpus` new ones, or alone.

    `models` are the handles that the job holds, the main one first. Every worker gets the result.
    A job that another job calls uses that one's workers.
    """
    if models:
        models[0].require_local_for(gpus=gpus, tensor_parallel=tensor_parallel > 1)
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1" and gpus is None and tensor_parallel == 1
    if is_alone or _team:
        return job()
    from wtv.jobs.distributed import on_workers

    sources = [model.source for model in models if model.source]
    device = sources[0].options.device if sources else "cpu"
    # A model that the caller has loaded cannot be opened by its name in another process.
    loaded = next((source for source in sources if type(source) is not ModelSource), "")
    return on_workers(gpus, device, loaded, partial(_take_part, job, sources), tensor_parallel)


def share_out(
    work: Callable[[list[Item]], Iterable[Made]],
    items: Sequence[Item],
    store: Callable[[list[Made]], None],
    unit: str,
) -> None:
    """Deal the items out to the workers in turn. `work` yields one result an item, in any order.

    A helper thread gives `store` what all have finished, a few times a second, so the model never
    waits for the disk. After an error or Ctrl-C, what has been finished is still stored.
    """
    if not items:
        return
    task = partial(_do_share, work, list(items))

    def keep(results: list[Made], tokens: int) -> None:
        if results:
            store(results)
        advance(len(results), tokens)

    with progress(len(items), unit) as advance, _team.running(task) if _team else nullcontext():
        task(keep)


def on_every_worker(task: Callable[[], Made]) -> Made:
    """Call `task` on all workers at once, and return what it gives on the first.

    Outside `share_out`, this is the way to run a model that several workers hold in parts.
    """
    with _team.running(task) if _team else nullcontext():
        return task()


def on_cores(
    function: Callable[[Item], Made], items: Sequence[Item], cores: int = -1
) -> Iterator[tuple[Item, Made]]:
    """Yield each item and its result, in any order, from a process on each of this node's cores."""
    from joblib import Parallel, delayed

    pool = Parallel(cores if len(items) > 1 else 1, return_as="generator_unordered")
    return pool(delayed(_with_item)(function, item) for item in items)


def _with_item(function: Callable[[Item], Made], item: Item) -> tuple[Item, Made]:
    return item, function(item)


def placed(options: ModelOptions) -> ModelOptions:
    """The options with this worker's cards, for a model that a running job opens."""
    if not _team or not _team.sources:
        return options
    main = _team.sources[0].options
    return replace(options, device=main.device, tensor_parallel=main.tensor_parallel)


def _do_share(
    work: Callable[[list[Item]], Iterable[Made]],
    items: list[Item],
    keep: Callable[[list[Made], int], None] = lambda results, tokens: None,
) -> None:
    workers = _team.workers if _team else None
    share = items[workers.group :: workers.groups] if workers else items
    relay = Relay(workers.gather if workers else lambda report: [report], keep)
    relay.carry(work(share) if share else (), is_kept=not workers or workers.reports)


def _take_part(job: Callable[[], Made], sources: list[ModelSource], workers: "Workers") -> Made:
    global _team
    for source in sources:
        source.options = workers.place(source.options)
    for source in sources if workers.tensor_parallel > 1 else ():
        _ = source.identity  # this may load the weights, which a group must do together
    _team = _Team(workers, sources)
    try:
        return _team.lead(job) if workers.rank == 0 else _team.follow()
    finally:
        _team = None


class _Team:
    def __init__(self, workers: "Workers", sources: list[ModelSource]) -> None:
        self.workers, self.sources = workers, sources
        self._others_wait = True

    def lead(self, job: Callable[[], Made]) -> Made:
        try:
            result = job()
        except BaseException:
            if self._others_wait:
                with suppress(WorkerLost):
                    self.workers.from_first((_FAILURE, None))
            raise
        self.workers.from_first((_RESULT, result))
        return result

    @contextmanager
    def running(self, task: Callable[[], object]) -> Iterator[None]:
        """The others run `task` during the block. An error in it ends them."""
        if not self._others_wait:
            raise WorkerLost
        pickled = io.BytesIO()
        _TaskPickler(pickled).dump(task)
        self._others_wait = False
        self.workers.from_first((_TASK, pickled.getvalue()))
        yield
        self._others_wait = True

    def follow(self) -> Any:
        while True:
            kind, message = self.workers.from_first(None)
            if kind == _FAILURE:
                raise WorkerLost
            if kind == _RESULT:
                return message
            unpickler = _TaskUnpickler(message, self.sources)
            task = unpickler.load()
            for source in self.sources if unpickler.used else ():
                if source not in unpickler.used:  # two models may not fit at once
                    source.release()
            task()


class _TaskPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, ModelSource):
            return value.name, value.options, value.identity
        return None


class _TaskUnpickler(pickle.Unpickler):
    """Gives a task the models of this worker, which stay loaded from one task to the next."""

    def __init__(self, pickled: bytes, sources: list[ModelSource]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._sources = sources
        self.used: list[ModelSource] = []

    def persistent_load(self, named: Any) -> ModelSource:
        name, options, identity = named
        source = next((held for held in self._sources if held.identity == identity), None)
        if source is None:
            source = open_model(name, placed(options))
            self._sources.append(source)
        if found := source.identity.differences(identity.parts):
            raise WtvError(f"This worker's {name} differs from the first's in {listing(found)}.")
        self.used.append(source)
        return source
