"""`wtv-extract`, which is also `wtv extract`."""

from wtv.cli import printers
from wtv.cli.build import build

extract = build("extract", printers.records, saved="Finished problems")
