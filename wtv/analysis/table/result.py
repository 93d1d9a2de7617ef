"""The table of models by benchmarks, as a terminal, LaTeX and Markdown show it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from wtv.analysis.result import Result
from wtv.analysis.tally import MUCH_OPEN

Row = Mapping[Any, Any]

_NOTES = {  # of the caption, by the column that calls for each
    "accuracy": "Parentheses hold 95% intervals, which count related problems once.",
    "against": "Differences are paired, on the problems that both models have answered.",
    "marked": "A problem is marked if the model's audit, an overlap or a label says it was seen.",
}
_COUNTS = re.compile("n|(paired_)?problems|(un)?marked|recalled|tested|in_training|searched")
_GREEK = "alpha beta gamma delta epsilon lambda mu pi sigma tau theta omega Delta".split()  # noqa: SIM905
_IN_LATEX = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        **{mark: f"{{{mark}}}" for mark in "[]*`"},  # after a row's end or a mark, these would act
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
        **{letter: f"$\\{name}$" for letter, name in zip("αβγδελμπστθωΔ", _GREEK, strict=True)},
        "−": "$-$",
        "†": r"$^\dagger$",
    }
)


@dataclass(frozen=True, repr=False, eq=False)
class Table(Result):
    """`table` has a row for each model and benchmark. The findings are its caption."""

    @classmethod
    def of(cls, records: pd.DataFrame, where: str) -> "Table":
        """`where` is the selection of answers, as the user gave it."""
        table = records.drop(columns=["by", "group"], errors="ignore")
        table = table.astype({name: "Int64" for name in table if _COUNTS.fullmatch(str(name))})
        notes = [note for column, note in _NOTES.items() if column in table]
        if "originals" in set(records.get("group", ())):
            notes.append("Answers to variants are left out.")
        if where:
            notes.append(f"Accuracies count only the answers with {where}.")
        if any("†" in cell for panel in _panels(table).values() for cell in panel.to_numpy().flat):
            notes.append(
                "† Answers that were cut off, have no verdict or are missing could move this "
                f"figure by {100 * MUCH_OPEN:.0f} points or more."
            )
        return cls(table, notes)

    def summary(self) -> pd.DataFrame:
        panels = pd.concat(_panels(self.table), names=["measure", "model"])
        return panels.reset_index(allow_duplicates=True)

    def markdown(self) -> str:
        """A table for each measure, and the caption."""
        parts = []
        for measure, panel in _panels(self.table).items():
            rows = [[measure, *panel.columns], *panel.itertuples()]
            lines = ["| " + " | ".join(map(_markdown, row)) + " |" for row in rows]
            lines.insert(1, "|---|" + "---:|" * panel.shape[1])
            parts.append("\n".join(lines))
        return "\n\n".join([*parts, _markdown(" ".join(self.findings))]).strip() + "\n"

    def latex(self) -> str:
        """One float with a panel for each measure. It needs the package booktabs."""
        panels = _panels(self.table)
        names = list(dict.fromkeys(self.table["benchmark"]))
        lines = [
            r"% Needs \usepackage{booktabs}",
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex(' '.join(['Models by benchmarks.', *self.findings]))}}}",
            r"\smallskip",
            rf"\begin{{tabular}}{{@{{}}l{'r' * len(names)}@{{}}}}",
            r"\toprule",
            " & ".join(map(_latex, ["Model", *names])) + r" \\",
        ]
        for measure, panel in panels.items():
            heading = (
                rf"\multicolumn{{{len(names) + 1}}}{{@{{}}l}}{{\emph{{{_latex(measure)}}}}} \\"
            )
            lines += [r"\midrule", heading]
            for model, *cells in panel.itertuples():
                small = [re.sub(r"\(.*\)", r"{\\scriptsize\g<0>}", _latex(cell)) for cell in cells]
                lines.append(" & ".join([_latex(model), *small]) + r" \\")
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", _one_line(text).translate(_IN_LATEX))


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~:@]|(?<=www)\.", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _panels(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each measure that some result gives, as texts by model and benchmark."""
    # By the column that a record needs: the panel's heading, and the text of a cell.
    measures: dict[str, tuple[str, Callable[[Row], str]]] = {
        "accuracy": ("Accuracy (%)", lambda row: _figure(row, "accuracy", "ci_", "")),
        "difference": (
            "Difference from {against} (points)",
            lambda row: _figure(row, "difference", "difference_", "difference_"),
        ),
        "unmarked_accuracy": (
            "Accuracy without marked problems (%)",
            lambda row: _figure(row, "unmarked_accuracy", "unmarked_", ""),
        ),
        "marked": (
            "Answers to marked problems",
            lambda row: f"{row['marked']:,.0f} of {row['marked'] + row['unmarked']:,.0f}",
        ),
        "verdict": ("Verdict of the audit", _verdict),
        "tested": (
            "Solved problems that are recalled",
            "{0[recalled]:,.0f} of {0[tested]:,.0f}".format,
        ),
        "searched": (
            "Problems in the training data",
            "{0[in_training]:,.0f} of {0[searched]:,.0f}".format,
        ),
        "problems": ("Problems answered", "{0[problems]:,.0f}".format),
    }
    cells: dict[str, dict[str, dict[str, str]]] = {}
    for name, (heading, text) in measures.items():
        for row in (row for row in table.to_dict("records") if pd.notna(row.get(name))):
            panel = cells.setdefault(heading.format(against=row.get("against")), {})
            panel.setdefault(row["model"], {})[row["benchmark"]] = text(row)
    benchmarks = list(dict.fromkeys(table["benchmark"]))
    panels = {name: pd.DataFrame(own).T.reindex(columns=benchmarks) for name, own in cells.items()}
    for heading, panel in panels.items():
        if heading.startswith("Problems") and panel.nunique().max() == 1:
            panels[heading] = panel.bfill()[:1].set_axis(["all models"])
    return {heading: panel.astype(object).fillna("–") for heading, panel in panels.items()}


def _figure(row: Row, name: str, interval: str, span: str) -> str:
    style = "+z.1f" if name == "difference" else ".1f"
    value, low, high = (
        format(100 * row[n], style) for n in (name, f"{interval}low", f"{interval}high")
    )
    is_open = row[f"{span}at_most"] - row[f"{span}at_least"] >= MUCH_OPEN
    return f"{value}{'†' * is_open} ({low}, {high})".replace("-", "−")


def _verdict(row: Row) -> str:
    has_share = row["verdict"] == "seen" and pd.notna(row["least_share"]) and row["least_share"]
    if not has_share:
        return row["verdict"]
    return f"seen, at least {int(100 * row['least_share'] + 1e-9)}%"  # a bound is rounded down
