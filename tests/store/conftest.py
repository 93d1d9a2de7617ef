import numpy as np
import pytest
import tiny

import wtv

# No two begin alike, so that each costs its own length in a batch.
PROBLEMS = [f"{n} + {7**n} is what?" for n in range(6)]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=1)


@pytest.fixture(scope="session")
def model(folder):
    return wtv.load_model(folder, device="cpu", head=False)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.h5"


@pytest.fixture
def extract(model, out):
    """Three batches of two problems. Returns the worker's record."""

    def run(problems=PROBLEMS, **options):
        defaults = {"model": model, "out": out, "layers": "0", "pool": "mean,tokens"}
        return wtv.extract(problems, **defaults | {"batch_tokens": 38} | options)[0]

    return run


@pytest.fixture(scope="session")
def same():
    """Whether two finished dumps hold the same problems and, within 1e-4, the same states."""

    def compare(a, b):
        with wtv.open(a) as ours, wtv.open(b) as theirs:
            ours.verify()
            return ours.problems.equals(theirs.problems) and all(
                np.max(tiny.relative(ours.states(layer, pool), theirs.states(layer, pool))) < 1e-4
                for pool in theirs.pools
                for layer in theirs.layers
            )

    return compare
