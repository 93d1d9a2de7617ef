"""wtv: hidden states of language models on math problems.

Every command is a function here, with the command's options as keywords. The names load on first
use, so that importing wtv costs nothing and analysis never imports torch.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from wtv.errors import WtvError as WtvError

if TYPE_CHECKING:  # editors read this list, and so does HOMES below
    from wtv.analysis.accuracy.command import accuracy as accuracy
    from wtv.analysis.accuracy.result import AccuracyFrame as AccuracyFrame
    from wtv.analysis.brittleness import Brittleness as Brittleness
    from wtv.analysis.brittleness import brittleness as brittleness
    from wtv.analysis.cluster import Clustering as Clustering
    from wtv.analysis.cluster import cluster as cluster
    from wtv.analysis.compare import Similarity as Similarity
    from wtv.analysis.compare import compare as compare
    from wtv.analysis.dim import Dimensions as Dimensions
    from wtv.analysis.dim import dim as dim
    from wtv.analysis.info import Info as Info
    from wtv.analysis.info import info as info
    from wtv.analysis.isotropy import Isotropy as Isotropy
    from wtv.analysis.isotropy import isotropy as isotropy
    from wtv.analysis.map import MapResult as MapResult
    from wtv.analysis.map import map as map
    from wtv.analysis.pca import Components as Components
    from wtv.analysis.pca import pca as pca
    from wtv.analysis.probe.command import probe as probe
    from wtv.analysis.probe.result import ProbeResult as ProbeResult
    from wtv.analysis.project import project as project
    from wtv.analysis.recall import Recall as Recall
    from wtv.analysis.recall import recall as recall
    from wtv.analysis.result import Result as Result
    from wtv.analysis.table.command import table as table
    from wtv.analysis.table.result import Table as Table
    from wtv.analysis.topology import Topology as Topology
    from wtv.analysis.topology import topology as topology
    from wtv.engine.model.loading import Model as Model
    from wtv.engine.model.source import load_model as load_model
    from wtv.jobs.audit.command import audit as audit
    from wtv.jobs.audit.memorization import memorization as memorization
    from wtv.jobs.audit.result import Audit as Audit
    from wtv.jobs.concepts.command import concepts as concepts
    from wtv.jobs.concepts.results import ConceptResult as ConceptResult
    from wtv.jobs.concepts.steer.answers import AblatedAnswers as AblatedAnswers
    from wtv.jobs.concepts.steer.command import steer as steer
    from wtv.jobs.concepts.steer.texts import SteeringResult as SteeringResult
    from wtv.jobs.diff.command import diff as diff
    from wtv.jobs.diff.result import Diff as Diff
    from wtv.jobs.doctor import doctor as doctor
    from wtv.jobs.extract.command import extract as extract
    from wtv.jobs.forcing.curves import Trace as Trace
    from wtv.jobs.grade import grade as grade
    from wtv.jobs.lens import Lens as Lens
    from wtv.jobs.lens import lens as lens
    from wtv.jobs.overlap.command import overlap as overlap
    from wtv.jobs.overlap.result import Overlap as Overlap
    from wtv.jobs.patch import Patching as Patching
    from wtv.jobs.patch import patch as patch
    from wtv.jobs.solve.command import solve as solve
    from wtv.jobs.study.command import study as study
    from wtv.jobs.study.result import Study as Study
    from wtv.jobs.trace import trace as trace
    from wtv.kernels.spectrum import effective_dimension as effective_dimension
    from wtv.kernels.svd import randomized_svd as randomized_svd
    from wtv.problems.generate import make_problems as make_problems
    from wtv.problems.variants import Variants as Variants
    from wtv.problems.variants import perturb as perturb
    from wtv.report.build import write_report as write_report
    from wtv.store.importing import import_vectors as import_vectors
    from wtv.store.reader import Dump as Dump
    from wtv.store.reader import open as open

_IMPORTS = re.findall(r"^    from (\S+) import (\w+)", Path(__file__).read_text("utf-8"), re.M)
HOMES: dict[str, str] = {name: module for module, name in _IMPORTS}

if not TYPE_CHECKING:  # a type checker that saw these would accept any name
    # `from wtv import *` hides no built-in name, and does not import torch for `Model`.
    __all__ = ["WtvError", *(name for name in HOMES if name not in ("open", "map", "Model"))]

    def __getattr__(name: str) -> object:
        if name not in HOMES:
            raise AttributeError(f"module 'wtv' has no attribute {name!r}")
        return getattr(import_module(HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*HOMES, *globals()})
