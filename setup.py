from pathlib import Path

from setuptools import find_packages, setup

EXTRAS = {
    # A CUDA build of torch brings the version of Triton that it needs.
    "cuda12": ["cupy-cuda12x>=14", "triton"],
    "cuda13": ["cupy-cuda13x>=14", "triton"],
    "grading": ["sympy>=1.13", "openai>=2"],
    "geometry": ["umap-learn>=0.5.7", "ripser>=0.6", "openTSNE>=1.0.4"],
    "files": ["openpyxl>=3.1", "datasets>=5"],
    "adapters": ["peft>=0.22"],
}
EXTRAS["all"] = [*EXTRAS["grading"], *EXTRAS["geometry"], *EXTRAS["files"], *EXTRAS["adapters"]]
# With these, the tests compile and emulate the CUDA kernels on a machine without a GPU.
EXTRAS["nvrtc"] = [
    *EXTRAS["cuda13"],
    "nvidia-cuda-nvrtc>=13,<14",
    "nvidia-cuda-runtime>=13,<14",
    "triton>=3.9",
]
EXTRAS["dev"] = [
    *EXTRAS["all"],
    "pytest>=8",
    "pytest-xdist>=3.6",
    "selenium>=4.51",
    "pillow",
    "mistral-common>=1.13",
    "gguf",
    "math-verify>=0.9",
    "scikit-dimension>=0.3",
    "ruff>=0.17,<0.18",
    "mypy>=2.5,<2.6",
]

setup(
    name="wtv",
    version="0.4.0",
    description="Hidden states of language models on math problems: extract, measure, grade, draw",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["wtv", "wtv.*"]),
    package_data={"wtv": ["py.typed", "kernels/cuda/*", "*/assets/**/*", "*/data/**/*"]},
    install_requires=[
        "torch>=2.11",
        "transformers>=5.17",
        "tokenizers>=0.22",
        "safetensors>=0.6",
        "huggingface-hub>=1",
        "joblib>=1.4",
        "accelerate>=1.15",
        "h5py>=3.12",
        "numpy>=2",
        "click>=8.2",
        "pandas>=2.2",
        "pyarrow>=17",
        "scipy>=1.14",
        "scikit-learn>=1.6",
        # It has no wheel for ARM nodes, where the `geometry` extra compiles it.
        "openTSNE>=1.0.4; platform_machine != 'aarch64'",
        "matplotlib>=3.9",
        "rich>=13",
        "psutil>=6",
        "jinja2>=3.1",
        "threadpoolctl>=3.5",
        "packaging",
        "rapidfuzz>=3.9",
    ],
    extras_require=EXTRAS,
    entry_points={
        "console_scripts": ["wtv=wtv.cli.main:main", "wtv-extract=wtv.cli.extract:extract"]
    },
)
