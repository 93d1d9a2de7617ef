"""The names under which `wtv/jobs/concepts` imports the model handle."""

from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.local import LocalHandle

Scorer = ModelHandle
LocalScorer = LocalHandle
