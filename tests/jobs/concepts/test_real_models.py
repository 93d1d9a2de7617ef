"""GPT-2 and SmolLM2. The reference figures were measured with no code of wtv."""

import numpy as np
import pandas as pd
import pytest
from planted import records

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "causal", "euclidean"),
    [("gpt2", 0.090, 0.133), ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.089, 0.279)],
)
def test_cosines_between_the_papers_concepts(cli, shared, model, causal, euclidean):
    table = pd.DataFrame(records(cli, "concepts", shared / "concepts", "--model", model))
    assert (len(table), (table["pairs"] >= 5).sum()) == (27, 24)
    assert table["mean_abs_cosine_causal"].mean() == pytest.approx(causal, abs=0.01)
    assert table["mean_abs_cosine_euclidean"].mean() == pytest.approx(euclidean, abs=0.01)


def test_male_to_female_makes_a_queen_and_no_kings(cli):
    options = ("--concept", "male-female", "--text", "Long live the", "--max-new-tokens", 0)
    options += ("--target", "king", "queen", "--off-target", "king", "kings")
    table = pd.DataFrame(records(cli, "steer", "language", "--model", "gpt2", *options))[:5]
    target, other = (np.diff(table[f"{name}_log_odds"]) for name in ("target", "off_target"))
    assert (target > 0.5).all() and (abs(other) < target / 5).all()
    assert " queen" in table["top_tokens"][4] and " queen" not in table["top_tokens"][0]
