"""The tables and figures of study_gsm8k.py. Intervals resample the problems of each split."""

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.stats import binomtest, fisher_exact

RESAMPLES = 2000
COLOURS = {"seen": "#D55E00", "unseen": "#0072B2", "probe": "#009E73", "control": "#777777"}
COLOURS["reworded"] = "#CC79A7"
STYLE = {"font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"legend.frameon": False, "lines.markersize": 4, "lines.linewidth": 1.2}


def read(path):
    return pd.read_json(path, lines=True, dtype=False)


def interval(statistic, *groups):
    """The statistic of independent groups of values, and its 95% bootstrap interval."""
    groups, rng = [np.asarray(group, float) for group in groups], np.random.default_rng(0)
    draws = [statistic(*(rng.choice(g, len(g)) for g in groups)) for _ in range(RESAMPLES)]
    return statistic(*groups), *np.quantile(draws, [0.025, 0.975])


def compared(values, seen):
    """The mean of each split, and their difference."""
    ours, theirs = values[seen].dropna(), values[~seen].dropna()
    return {
        "seen": interval(np.mean, ours),
        "unseen": interval(np.mean, theirs),
        "seen - unseen": interval(lambda a, b: a.mean() - b.mean(), ours, theirs),
    }


def compared_shares(hits, seen):
    """Wilson's intervals, and Newcombe's for the difference. Resampling gives none at 0 or 1."""
    (a, a_low, a_high), (b, b_low, b_high) = both = [
        (own.mean(), *binomtest(int(own.sum()), len(own)).proportion_ci(method="wilson"))
        for own in (hits[seen], hits[~seen])
    ]
    down, up = np.hypot(a - a_low, b_high - b), np.hypot(a_high - a, b - b_low)
    return {"seen": both[0], "unseen": both[1], "seen - unseen": (a - b, a - b - down, a - b + up)}


def show(title, rows, form):
    print(f"\n{title}")
    cell = f"{{:{form}}} ({{:{form}}} to {{:{form}}})".format
    print(pd.DataFrame(rows).T.map(lambda each: cell(*each)).to_string())


def sizes(seen):
    return f"{seen.sum()} seen and {(~seen).sum()} unseen"


def errorbars(axes, x, intervals, **look):
    value, low, high = np.array(intervals).T
    axes.errorbar(x, value, [value - low, high - value], marker="o", capsize=2, **look)


def replication(graded):
    """On further problems, beside the steps of their solutions: the splits may differ in those."""
    right, seen = graded["correct"].eq(True).astype(float), graded["id"].str.startswith("train")
    rows = {
        "further": compared(right, seen),
        "cut off": compared(graded["finish_reason"].eq("length").astype(float), seen),
        "undecided": compared(graded["correct"].isna().astype(float), seen),
    }
    show(f"Accuracy, of {sizes(seen)} further problems", rows, ".1%")
    print(f"Fisher's exact test: p = {fisher_exact(pd.crosstab(seen, right)).pvalue:.2f}")
    steps = graded["solution"].str.count("\n")
    show("Their solutions", {"steps": compared(steps, seen)}, ".2f")
    return rows["further"]


def accuracy(axes, originals, graded, further):
    """An answer that was cut off, or that the rules cannot read, is not right."""
    graded = graded.assign(
        original=graded["id"].str.partition("/")[0],
        is_twin=graded["id"].str.contains("/"),
        right=graded["correct"].eq(True).astype(float),
        cut_off=graded["finish_reason"].eq("length").astype(float),
    )
    graded["undecided"] = graded["correct"].isna() * (1 - graded["cut_off"])
    pairs = graded.pivot(index="original", columns="is_twin")
    seen = originals.set_index("id")["seen"][pairs.index]
    right = pairs["right"]
    rows = {
        "original": compared(right[False], seen),
        "new numbers": compared(right[True], seen),
        "drop": compared(right[False] - right[True], seen),
        "cut off": compared(pairs["cut_off"].mean(axis=1), seen),
        "undecided": compared(pairs["undecided"].mean(axis=1), seen),
    }
    show(f"Accuracy, of {sizes(seen)} pairs", rows, ".1%")
    if further is not None:
        rows["further"] = replication(further)
    ticks = {"original": "originals", "new numbers": "their twins", "further": "fresh sample"}
    names = [name for name in ticks if name in rows]
    for shift, split in ((-0.08, "seen"), (0.08, "unseen")):
        look = {"color": COLOURS[split], "label": split, "linestyle": "none"}
        errorbars(axes, np.arange(len(names)) + shift, [rows[n][split] for n in names], **look)
    axes.set_xticks(range(len(names)), map(ticks.get, names))
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, 1), ylabel="solved", title="Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()


def timing(axes, originals, trace):
    cuts = trace.pivot(index="id", columns="kept")
    seen = originals.set_index("id")["seen"][cuts.index]
    is_first = (cuts["rank_reference"] == 1).astype(float)
    by_cut = {
        f"ranked first at {kept:.0%}": compared_shares(is_first[kept], seen) for kept in is_first
    }
    rows = by_cut | {"mean over the cuts": compared(is_first.mean(axis=1), seen)}
    rows["share of reasoning needed"] = compared(cuts["settled"][0].astype(float), seen)
    show(f"The answer along the reasoning, in {sizes(seen)} solved problems", rows, ".1%")
    at_once = {"at 0%": compared(cuts["logp_reference"][0].astype(float), seen)}
    show("Its log-probability", at_once, ".2f")
    for shift, split in ((-0.01, "seen"), (0.01, "unseen")):
        points = [row[split] for row in by_cut.values()]
        errorbars(axes, is_first.columns + shift, points, color=COLOURS[split], label=split)
    axes.set(xlabel="share of the reasoning kept", ylabel="answer ranked first", ylim=(0, 1.02))
    axes.set_title("When the model has the answer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend()


def auroc(values, seen):
    def score(ours, theirs):
        return (np.sign(ours[:, None] - theirs).mean() + 1) / 2

    return interval(score, values[seen], values[~seen])


def read_losses(path, originals):
    return read(path).merge(originals[["id", "seen", "held_out"]]).set_index("id")


def losses(originals, folder):
    every = read_losses(folder / "loss.jsonl", originals)
    reworded = read_losses(folder / "reworded_loss.jsonl", originals)
    sets = {"all": every, "held out": every[every["held_out"]], "reworded": reworded}
    rows = {
        name: compared(own["loss"], own["seen"]) | {"AUROC": auroc(-own["loss"], own["seen"])}
        for name, own in sets.items()
    }
    show("The loss of the questions", rows, ".3f")


def probes(panels, originals, folder):
    every, carried = read(folder / "probe.jsonl"), read(folder / "carried.jsonl")
    for table in (every, carried):
        shown = table.filter(regex="^(pool|layer|score|low|high|lead_low|test.*|.*_baseline)$")
        print(f"\nThe probe's AUROC, on {table['n'][0]} questions")
        print(shown.round(3).to_string(index=False))
    tables = carried.assign(loss_baseline=every["loss_baseline"])
    held_out = read(folder / "projections.jsonl").merge(originals[["id", "seen"]])
    rows = {name: auroc(held_out[name], held_out["seen"]) for name in ("original", "reworded")}
    with np.load(folder / "seen.npz") as saved:
        title = f"The direction of layer {saved['layer']} ({saved['pool']}), on held-out problems"
    show(title, {"AUROC": rows}, ".3f")
    for axes, (pool, table) in zip(panels, tables.groupby("pool", sort=False), strict=True):
        layer_curves(axes, table)
        axes.set_title(f"Probe on the {pool} state")
    panels[0].figure.legend(
        *panels[0].get_legend_handles_labels(), ncols=4, loc="outside lower center"
    )


def layer_curves(axes, table):
    x = np.arange(len(table))
    for prefix, label, colour in (("", "questions", "probe"), ("test_", "reworded", "reworded")):
        score = table["test" if prefix else "score"]
        axes.plot(x, score, color=COLOURS[colour], label=f"probe, {label}")
        ends = (table[f"{prefix}low"], table[f"{prefix}high"])
        axes.fill_between(x, *ends, color=COLOURS[colour], alpha=0.2, linewidth=0)
    for name, line in (("loss", "--"), ("text", ":")):
        axes.plot(x, table[f"{name}_baseline"], line, color=COLOURS["control"], label=f"the {name}")
    axes.set_xticks(x[::5], table["layer"][::5])
    axes.set(xlabel="layer", ylabel="AUROC", ylim=(0.25, 1.02))


def write(folder, originals, graded):
    with rc_context(STYLE):
        figures = {
            name: Figure((7, 2.6), layout="constrained") for name in ("answers", "directions")
        }
        first, second = figures["answers"].subplots(1, 2)
        third = figures["directions"].subplots(1, 2)
        further = folder / "further_graded.jsonl"
        accuracy(first, originals, graded, read(further) if further.exists() else None)
        if traces := sorted(folder.glob("trace_?.jsonl")):
            timing(second, originals, pd.concat(map(read, traces)))
        if (folder / "loss.jsonl").exists():
            losses(originals, folder)
        if (folder / "projections.jsonl").exists():
            probes(third, originals, folder)
        for name, figure in figures.items():
            figure.savefig(folder / f"study-{name}.png", dpi=130)
