"""A classifier that sees only the text. What it can tell apart is no evidence of exposure."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

FOLDS = 5
# A model's loss feels punctuation, spacing and digits too, so they count beside the words.
PIECES = r"[\u3040-\u9fff\uac00-\ud7af]|[^\W\d_]+|\s\s+|[^ ]"


def blind_scores(texts: Sequence[str], is_input: np.ndarray, families: np.ndarray) -> np.ndarray:
    """(texts,): how much each looks like the input, to a classifier that saw none of its family."""
    words = TfidfVectorizer(
        token_pattern=PIECES, ngram_range=(1, 2), lowercase=False, sublinear_tf=True
    ).fit_transform(texts)
    lengths = np.log1p([len(text) for text in texts])
    features = sparse.hstack([words, (lengths - lengths.mean())[:, None]], format="csr")
    folds = GroupKFold(FOLDS, shuffle=True, random_state=0)
    classifier = LogisticRegression(C=10, class_weight="balanced", solver="liblinear")
    return cross_val_predict(
        classifier, features, is_input, groups=families, cv=folds, method="decision_function"
    )
