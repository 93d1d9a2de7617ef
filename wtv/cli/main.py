"""The `wtv` command, with its subcommands grouped by the user's question."""

import click

from wtv.cli import printers
from wtv.cli.build import build
from wtv.cli.extract import extract

QUESTIONS = {
    "Has the benchmark leaked": [
        build("audit", saved="The scores so far"),
        build("overlap", saved="With --out, the pieces searched so far"),
        build("diff", saved="The scores so far"),
        build("memorization", printers.memorization, saved="The scores so far"),
    ],
    "Does the model recall, or work it out": [
        build("study", printers.study, saved="The finished stages"),
        build("perturb", printers.perturb),
        build("brittleness"),
        build("problems", printers.problems),
    ],
    "How well does it score": [
        build("solve", printers.solve, saved="The answers so far"),
        build("grade", printers.grade, saved="A judge's reports so far"),
        build("accuracy", printers.accuracy),
        build("table"),
    ],
    "What do its hidden states hold": [
        extract,
        build("report", printers.nothing),
        build("probe"),
        build("recall"),
        build("compare"),
        build("info"),
        build("import", printers.imported),
    ],
    "What shape do the states have": [
        build("map", printers.map),
        build("cluster", printers.cluster),
        *map(build, ("dim", "pca", "isotropy", "topology")),
    ],
    "Where does an answer come from": [
        build("trace", saved="The scores so far"),
        build("lens", saved="With --out, the scores so far"),
        build("patch", saved="With --out, the scores so far"),
        build("concepts"),
        build("steer"),
        build("project", printers.project),
    ],
    "Does it work on this machine": [build("doctor")],
}


class _Grouped(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for question, commands in QUESTIONS.items():
            formatter.write(f"\n{question}?\n")
            rows = [(f"{each.name:{width}}", each.get_short_help_str(200)) for each in commands]
            with formatter.indentation():
                formatter.write_dl(rows)


@click.group(
    cls=_Grouped,
    commands=[command for commands in QUESTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="wtv")
def main() -> None:
    """Audit language models for benchmark contamination, and study their hidden states.

    The first command under each question is the one to start with. `wtv COMMAND --help` lists a
    command's options.
    """
