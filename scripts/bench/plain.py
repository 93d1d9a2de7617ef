"""Each analysis as a short script with scikit-learn would do it, for analysis.py to time.

python -m scripts.bench.plain JOB DUMP.h5 LAYER

Each job imports only what it needs, and computes the bare result without baselines or intervals.
"""

import sys

import h5py
import numpy as np


def read(path, layer):
    """The stored bits as they are, which is h5py's fastest way, and without checksums."""
    with h5py.File(path) as file:
        stored = file[f"states/mean/{layer}"]
        if stored.id.get_type().get_size() != 2 or stored.dtype == np.float16:
            return stored[()]
        bits = np.empty(stored.shape, np.uint16)
        stored.id.read(h5py.h5s.ALL, h5py.h5s.ALL, bits, stored.id.get_type())
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def sample(count, most):
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def dim(states, path):
    from sklearn.decomposition import PCA

    faster = "covariance_eigh" if len(states) >= states.shape[1] else "full"
    return PCA(0.8, svd_solver=faster).fit(states).n_components_


def pca(states, path, k=50):
    from sklearn.decomposition import PCA

    return PCA(k, random_state=0).fit_transform(states).var(axis=0).sum()


def map_by_pca(states, path):
    return pca(states, path, 2)


def tsne(states, path):
    from sklearn.manifold import TSNE

    return TSNE(random_state=0).fit(states).kl_divergence_


def umap(states, path):
    from umap import UMAP

    return UMAP(random_state=0).fit_transform(states).std()


def cluster(states, path):
    from sklearn.cluster import KMeans

    return KMeans(6, random_state=0).fit(states).inertia_


def isotropy(states, path):
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score
    from sklearn.neighbors import NearestNeighbors

    some = states[sample(len(states), 2000)]
    for k in range(2, 16):
        silhouette_score(some, KMeans(k, random_state=0).fit_predict(some))
    gaps = NearestNeighbors(n_neighbors=101).fit(states).kneighbors(some)[0][:, 1:]
    return 1 / np.log(gaps[:, -1:] / gaps[:, :-1]).mean()


def topology(states, path):
    from ripser import ripser
    from sklearn.decomposition import PCA

    scores = PCA().fit_transform(states[sample(len(states), 400)])
    nulls = np.random.default_rng(0).standard_normal((19, *scores.shape)) * scores.std(axis=0)
    return [np.diff(ripser(cloud)["dgms"][1]).max() for cloud in (scores, *nulls)][0]


def compare(states, path):
    from sklearn.metrics.pairwise import linear_kernel
    from sklearn.preprocessing import KernelCenterer

    gram = KernelCenterer().fit_transform(linear_kernel(states[sample(len(states), 2000)]))
    return np.vdot(gram, gram) / np.linalg.norm(gram) ** 2


def accuracy(model, states, path):
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    import wtv

    with wtv.open(path) as dump:
        domains = dump.problems["domain"].to_numpy(str)
    rows = sample(len(states), 5000)
    pipeline = make_pipeline(StandardScaler(), model)
    return cross_val_score(pipeline, states[rows], domains[rows]).mean()


def probe(states, path):
    from sklearn.linear_model import RidgeClassifierCV

    return accuracy(RidgeClassifierCV(4096 * np.logspace(-4, 4, 17)), states, path)


def probe_untuned(states, path):
    """The fastest way, where a good penalty is known beforehand."""
    from sklearn.linear_model import RidgeClassifier

    return accuracy(RidgeClassifier(4096 * 3), states, path)


if __name__ == "__main__":
    job, path, layer = sys.argv[1:]
    print(globals()[job](read(path, layer), path))
