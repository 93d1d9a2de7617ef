import pytest
import tiny

import wtv

PROBLEMS = [
    "Add 2 and 3.",
    "1+1",
    "What is the last digit of $7^{2024}$? Explain.",
    "Add 2 and 3. Then double it.",  # another prompt is its prefix
    "Add 2 and 3.",  # a duplicate
    "x",
    "Stop</s>here, é",  # the end-of-text token inside a prompt
]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), "llama", chat=tiny.CHAT)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.h5"


@pytest.fixture
def extract(out):
    """Extract every pool of some awkward problems into `out`. Returns the worker's record."""

    def run(model, problems=PROBLEMS, **options):
        defaults = {"pool": "last,mean,problem_last,tokens", "device": "cpu", "overwrite": True}
        return wtv.extract(problems, model=model, out=out, **defaults | options)[0]

    return run
