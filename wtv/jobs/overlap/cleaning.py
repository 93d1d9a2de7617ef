"""--clean: a training file again, without some of its rows."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from wtv.io.files import replacing
from wtv.jobs.overlap.files import TABLES, Piece, batches_of, opened, rows_of

GROUP_BYTES = 64 * 2**20  # of a Parquet file's row group


class Cleaning(NamedTuple):
    whole: Piece
    target: str
    dropped: tuple[int, ...]  # rows, from 1


def write_clean(job: Cleaning) -> None:
    dropped = {row - 1 for row in job.dropped}
    with replacing(job.target, overwrite=True) as draft:
        if not dropped:
            shutil.copyfile(job.whole.path, draft)
        elif job.whole.format in TABLES:
            _write_table(job.whole, dropped, draft)
        else:
            _write_text(job.whole, dropped, draft)


def _write_text(whole: Piece, dropped: set[int], path: Path) -> None:
    """Every other row keeps its bytes. A header or an opening bracket stays."""
    with opened(path, "wb") as file:
        has_written = False
        for position, row in enumerate(rows_of(whole)):
            is_kept = row.number not in dropped
            if position == 0 or not row.raw or (is_kept and has_written):
                file.write(row.before)
            if is_kept:
                file.write(row.raw)
                has_written = True


def _write_table(whole: Piece, dropped: set[int], path: Path) -> None:
    if whole.format == ".parquet":
        codec = pq.read_metadata(whole.path).row_group(0).column(0).compression
        codec = codec.replace("UNCOMPRESSED", "NONE").removesuffix("_RAW")
        writer = pq.ParquetWriter(path, pq.read_schema(whole.path), compression=codec)
    else:
        writer = pa.ipc.new_stream(path, next(batches_of(whole)).schema)
    with writer:
        first, size, held = 0, 0, []
        for batch in batches_of(whole):
            held.append(batch.filter([first + n not in dropped for n in range(len(batch))]))
            first, size = first + len(batch), size + batch.nbytes
            if size > GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held))
                size, held = 0, []
        if held:
            writer.write_table(pa.Table.from_batches(held))
