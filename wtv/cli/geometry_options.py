"""Options that the commands on a dump's geometry share."""

import click

from wtv.cli.common import Decorator, device_option, options, overwrite_option, seed_option


def choice(*names: str) -> click.Choice:
    return click.Choice(names, case_sensitive=False)


def lower(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    return value and value.lower()


def sample_option(default: int | None, help: str) -> Decorator:
    return click.option("--sample", type=click.IntRange(10), default=default, help=help)


one_dump = click.argument("dump")
several_dumps = click.argument("dump", nargs=-1, required=True)
layer_option = click.option("--layer", help="One layer.  [default: the middle one]")
layers_option = click.option(
    "--layers", "--layer", default="all", help="As in embed,0,5-8,-1,final."
)
pool_option = click.option(
    "--pool", callback=lower, help="Which vector stands for a problem.  [default: mean]"
)
labels_option = click.option(
    "--labels",
    multiple=True,
    metavar="FILE",
    help="More columns, joined by `problem` or `id`; a graded file serves. Repeatable.",
)
DISTANCES = ("euclidean", "cosine", "whitened", "geodesic")
distance_option = click.option("--distance", type=choice(*DISTANCES), default="euclidean")
map_method_option = click.option(
    "--method", type=choice("pca", "umap", "tsne", "isomap"), default="pca"
)
colour_option = click.option("--colour", "--color", metavar="COLUMN", help="Colour by this column.")
k_option = click.option(
    "-k", type=click.IntRange(2), help="Number of clusters.  [default: the best silhouette]"
)
plot_option = click.option("--plot", metavar="FILE", help="Save the figure: .png, .svg or .pdf.")
run_options = options(seed_option, device_option, overwrite_option)
