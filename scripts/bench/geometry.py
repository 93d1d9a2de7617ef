"""wtv's probe and intrinsic dimension beside the usual libraries, on one layer of a dump.

python -m scripts.bench.geometry DUMP.h5 [--target domain]
"""

import argparse
import time

import numpy as np
import skdim
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wtv
from wtv.analysis.states import middle_layer
from wtv.cli.common import emit
from wtv.geometry.intrinsic import intrinsic_dimension
from wtv.geometry.probes import Probe
from wtv.geometry.ridge import PENALTIES
from wtv.geometry.sampling import distinct_rows
from wtv.labels.families import families
from wtv.labels.load import load_labels


def timed(name, job):
    """The best of three runs."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        result = job()
        seconds.append(time.perf_counter() - start)
    return {"method": name, "result": float(result), "seconds": min(seconds)}


def probes(states, labels, target):
    classes = labels.variable(target).classes
    rows = np.flatnonzero([len(names) == 1 for names in classes])
    truth = np.unique([classes[row][0] for row in rows], return_inverse=True)[1]
    probe, features = Probe(truth, families(labels, rows), "accuracy"), states[rows]

    def accuracy(model):
        pipeline = make_pipeline(StandardScaler(), model)
        folds = PredefinedSplit(probe.folds)
        return (cross_val_predict(pipeline, features, truth, cv=folds) == truth).mean()

    ridge = RidgeClassifierCV(PENALTIES * len(rows))
    yield timed("wtv probe, with 3 shuffles and its interval", lambda: probe.score(features).value)
    yield timed("scikit-learn RidgeClassifierCV, the score alone", lambda: accuracy(ridge))


def dimensions(states):
    states = states[distinct_rows(states)]  # scikit-dimension cannot take duplicates

    def theirs():
        skdim.id.TwoNN().fit(states)
        return skdim.id.MLE().fit(states, n_neighbors=100).dimension_

    yield timed("wtv, MLE and TwoNN", lambda: intrinsic_dimension(states, sample=len(states)).lid)
    yield timed("scikit-dimension, MLE and TwoNN", theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dump")
    parser.add_argument("--target", default="domain")
    options = parser.parse_args()
    with wtv.open(options.dump) as dump:
        states, labels = dump.states(middle_layer(dump.layers), "mean"), load_labels(dump)
    emit([*probes(states, labels, options.target), *dimensions(states)], as_json=False)


if __name__ == "__main__":
    main()
