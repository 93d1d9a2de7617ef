"""Dumps with planted structure, for the tests of the geometry commands and the report."""

import json

import numpy as np

from wtv.problems.read import read_problems
from wtv.store.whole import write_dump

DOMAINS = ("Algebra", "Geometry", "Number Theory")


def words(random, count=8):
    """A text that shares its wording with no other, and says nothing of any label."""
    return " ".join("".join(random.choice(list("abcdef"), 3)) for _ in range(count))


def save(path, rows, states, pool="mean", **more):
    write_dump(path, read_problems(rows), {pool: states}, model="planted", **more)
    return path


def planted(count=150, width=12, seed=0):
    """Rows and states. Layer 0 is noise, 1 has a cluster a domain, and 2 a line of difficulty."""
    random = np.random.default_rng(seed)
    domain, level = np.arange(count) % 3, random.integers(1, 6, count)
    rows = [
        {
            "id": f"p{n}",
            "problem": words(random, random.integers(5, 20)),
            "domain": [f"Mathematics -> {DOMAINS[domain[n]]} -> Part {n % 2}"],
            "level": f"Level {level[n]}",
        }
        for n in range(count)
    ]
    noise = random.standard_normal((3, count, width))
    noise[1] += 12 * np.eye(width)[domain]
    noise[2, :, 0] += 5 * level
    return rows, {str(layer): values.astype(np.float32) for layer, values in enumerate(noise)}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def records(cli, *args):
    return json.loads(cli(*args, "--json").stdout)
