"""wtv: hidden states of language models on math problems.

Every command is a function here, with the command's options as keywords. The names load on first
use, so that importing wtv costs nothing and analysis never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from wtv.errors import WtvError as WtvError

if TYPE_CHECKING:  # for editors and type checkers; a test holds this list to the one below
    from wtv.analysis.accuracy.command import accuracy as accuracy
    from wtv.analysis.brittleness import brittleness as brittleness
    from wtv.analysis.cluster import cluster as cluster
    from wtv.analysis.compare import compare as compare
    from wtv.analysis.dim import dim as dim
    from wtv.analysis.info import info as info
    from wtv.analysis.isotropy import isotropy as isotropy
    from wtv.analysis.map import map as map
    from wtv.analysis.pca import pca as pca
    from wtv.analysis.probe.command import probe as probe
    from wtv.analysis.project import project as project
    from wtv.analysis.recall import recall as recall
    from wtv.analysis.result import Result as Result
    from wtv.analysis.table.command import table as table
    from wtv.analysis.topology import topology as topology
    from wtv.engine.model.source import load_model as load_model
    from wtv.jobs.audit.command import audit as audit
    from wtv.jobs.audit.memorization import memorization as memorization
    from wtv.jobs.concepts.command import concepts as concepts
    from wtv.jobs.concepts.steer.command import steer as steer
    from wtv.jobs.diff.command import diff as diff
    from wtv.jobs.doctor import doctor as doctor
    from wtv.jobs.extract.command import extract as extract
    from wtv.jobs.grade import grade as grade
    from wtv.jobs.lens import lens as lens
    from wtv.jobs.overlap.command import overlap as overlap
    from wtv.jobs.patch import patch as patch
    from wtv.jobs.solve.command import solve as solve
    from wtv.jobs.study.command import study as study
    from wtv.jobs.trace import trace as trace
    from wtv.kernels.spectrum import effective_dimension as effective_dimension
    from wtv.kernels.svd import randomized_svd as randomized_svd
    from wtv.problems.generate import make_problems as make_problems
    from wtv.problems.variants import perturb as perturb
    from wtv.report.build import write_report as write_report
    from wtv.store.importing import import_vectors as import_vectors
    from wtv.store.reader import Dump as Dump
    from wtv.store.reader import open as open

_HOMES = {
    "overlap": "wtv.jobs.overlap.command",
    "diff": "wtv.jobs.diff.command",
    "table": "wtv.analysis.table.command",
    "accuracy": "wtv.analysis.accuracy.command",
    "brittleness": "wtv.analysis.brittleness",
    "cluster": "wtv.analysis.cluster",
    "compare": "wtv.analysis.compare",
    "pca": "wtv.analysis.pca",
    "dim": "wtv.analysis.dim",
    "info": "wtv.analysis.info",
    "isotropy": "wtv.analysis.isotropy",
    "map": "wtv.analysis.map",
    "probe": "wtv.analysis.probe.command",
    "project": "wtv.analysis.project",
    "recall": "wtv.analysis.recall",
    "Result": "wtv.analysis.result",
    "topology": "wtv.analysis.topology",
    "load_model": "wtv.engine.model.source",
    "audit": "wtv.jobs.audit.command",
    "concepts": "wtv.jobs.concepts.command",
    "doctor": "wtv.jobs.doctor",
    "extract": "wtv.jobs.extract.command",
    "grade": "wtv.jobs.grade",
    "lens": "wtv.jobs.lens",
    "memorization": "wtv.jobs.audit.memorization",
    "patch": "wtv.jobs.patch",
    "solve": "wtv.jobs.solve.command",
    "steer": "wtv.jobs.concepts.steer.command",
    "study": "wtv.jobs.study.command",
    "trace": "wtv.jobs.trace",
    "effective_dimension": "wtv.kernels.spectrum",
    "randomized_svd": "wtv.kernels.svd",
    "make_problems": "wtv.problems.generate",
    "perturb": "wtv.problems.variants",
    "write_report": "wtv.report.build",
    "import_vectors": "wtv.store.importing",
    "Dump": "wtv.store.reader",
    "open": "wtv.store.reader",
}

if not TYPE_CHECKING:  # a type checker that saw these would accept any name
    __all__ = ["WtvError", *_HOMES]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'wtv' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})
