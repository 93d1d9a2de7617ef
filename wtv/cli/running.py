"""What the long-running commands share: options for answers and endpoints, and an orderly stop."""

import click

from wtv.cli.common import options
from wtv.cli.common import resumable as resumable
from wtv.cli.common import same_command as same_command
from wtv.options import CONCURRENCY, RETRIES, TIMEOUT

POSITIVE = click.IntRange(1)
SECONDS = click.FloatRange(0, 1e6, min_open=True)

endpoint_options = options(
    click.option("--base-url", metavar="URL", help="An OpenAI-compatible endpoint to send to."),
    click.option(
        "--api-key-env",
        metavar="NAME",
        help="The variable that holds its key.  "
        "[default: OPENAI_API_KEY for OpenAI, WTV_API_KEY for others]",
    ),
    click.option(
        "--concurrency",
        type=POSITIVE,
        default=CONCURRENCY,
        help="Requests at a time.  [default: 512 at vLLM or SGLang, 8 elsewhere]",
    ),
    click.option(
        "--retries", type=click.IntRange(0), default=RETRIES, help="Retries of a request."
    ),
    click.option(
        "--timeout",
        type=SECONDS,
        default=TIMEOUT,
        help="Seconds to wait for a reply.  [default: a day at vLLM or SGLang, 1800 elsewhere]",
    ),
)
gpus_option = click.option("--gpus", type=POSITIVE, help="Start N workers on this node.")
tokenizer_option = click.option(
    "--tokenizer",
    metavar="NAME",
    help="With --base-url at vLLM or SGLang: the hub name or folder of the model's tokenizer.",
)
server_options = options(endpoint_options, tokenizer_option)
answering_options = options(
    click.option("-n", "--samples", type=POSITIVE, default=1, help="Answers to each problem."),
    click.option(
        "--max-new-tokens",
        "--max-tokens",
        type=POSITIVE,
        help="Longest answer, reasoning included.  "
        "[default: 2048; 32768 for a thinking model; or the endpoint's own]",
    ),
    click.option(
        "--temperature",
        type=float,
        help="[default: 0 for one sample, 0.7 for several; a thinking model's or endpoint's own]",
    ),
    click.option("--stop", multiple=True, metavar="TEXT", help="End an answer at this text."),
    click.option(
        "--instruction",
        metavar="TEXT",
        help="Follows the problem; '' for none.  [default: asks for a box, unless --template]",
    ),
)
