"""Judges that see only the text. What they can tell apart is no evidence of exposure."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

FOLDS = 5
NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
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


def blind_gaps(texts: Sequence[str], originals: Sequence[int], twins: Sequence[str]) -> np.ndarray:
    """(twins,): how much commoner each original's numbers are than its twin's, in the other texts.

    Authors favour some numbers, and any model knows that. `originals` are rows of `texts`.
    """
    numbers = [set(NUMBER.findall(text)) for text in texts]
    uses = Counter(number for own in numbers for number in own)
    gaps = []
    for row, twin in zip(originals, twins, strict=True):
        new = set(NUMBER.findall(twin))
        own = sum(math.log(uses[number]) for number in numbers[row] - new)  # itself stands for 1
        gaps.append(own - sum(math.log(1 + uses[number]) for number in new - numbers[row]))
    return np.array(gaps, float)
