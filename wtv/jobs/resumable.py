"""The resumable map: work on many items, shared among the workers, with each result stored once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from wtv.io.files import PathLike
from wtv.io.identity import Identity
from wtv.io.journal import KeyedJournal
from wtv.io.lock import Lock
from wtv.jobs.workers import on_every_worker, share_out
from wtv.messages import log

Item = TypeVar("Item", bound=Hashable)


class ResumableMap:
    """A block of `with` in which any number of maps share one journal, under its lock.

    A result is stored under its item and the identity of its map, so no other model or setting can
    take it up. Without a `journal`, nothing is stored. `overwrite` discards the journal when the
    first map starts. A file that is no journal is refused even then.
    """

    def __init__(self, journal: Path | None, overwrite: bool = False) -> None:
        self._path, self._is_stale = journal, overwrite
        self._outdated: list[Path] = []
        self._is_temporary = False

    @classmethod
    def until_written(cls, outputs: Sequence[PathLike | None], overwrite: bool) -> "ResumableMap":
        """The map of a job that writes `outputs` in the block. Its journal lies beside the first.

        The journal is removed when the block succeeds. With `overwrite`, earlier outputs go when
        the first new result is stored, so that a stopped run resumes without that option.
        """
        paths = [Path(output) for output in outputs if output]
        made = cls(paths[0].with_name(paths[0].name + ".partial") if paths else None, overwrite)
        made._outdated, made._is_temporary = paths if overwrite else [], True
        return made

    def __enter__(self) -> "ResumableMap":
        with ExitStack() as stack:
            if self._path:
                stack.enter_context(Lock(self._path))
            self._journal = KeyedJournal(self._path)
            self._lock = stack.pop_all()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            if self._is_temporary and error is None:
                self._journal.discard()

    def map(
        self,
        work: Callable[[list[Item]], Iterable[tuple[Item, Any]]],
        items: Iterable[Item],
        identity: Identity,
        unit: str,
        is_final: Callable[[Any], bool] = lambda result: True,
    ) -> dict[Item, Any]:
        """Each item's result, in the items' order. An item that `work` leaves out is missing.

        `work` gets a worker's share of the items that lack a result, and yields each item with its
        result, in any order. Items and results are what JSON can hold, and a result comes back as
        JSON gives it. A stored one that is not final, such as a failure, is made again.
        """
        stored = self._results()
        keys = {item: identity.key(item) for item in items}
        todo = [item for item, key in keys.items() if not (key in stored and is_final(stored[key]))]
        if done := len(keys) - len(todo):
            log.info(f"{done:,} of {len(keys):,} {unit} are stored already.")
        share_out(work, todo, lambda made: self._store({keys[i]: got for i, got in made}), unit)
        return {item: stored[key] for item, key in keys.items() if key in stored}

    def once(self, task: Callable[[], Any], item: Any, identity: Identity) -> Any:
        """The stored result of a single item, or else what `task` gives, run on every worker."""
        stored, key = self._results(), identity.key(item)
        if key not in stored:
            self._store({key: on_every_worker(task)})
        return stored[key]

    def _results(self) -> dict[str, Any]:
        if self._is_stale:
            self._journal.discard()
            self._is_stale = False
        return self._journal.results

    def _store(self, results: dict[str, Any]) -> None:
        while self._outdated:
            self._outdated.pop().unlink(missing_ok=True)
        self._journal.put_all(results)
