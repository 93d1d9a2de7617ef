"""The `wtv` command: every `Command` that a module of this package defines."""

import pkgutil
from importlib import import_module

import click

import wtv.cli
from wtv.cli.common import Command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="wtv")
def main() -> None:
    """Does a language model recall a math problem, or work it out?"""


for _module in pkgutil.iter_modules(wtv.cli.__path__):
    if _module.name != "main":
        for _value in vars(import_module(f"wtv.cli.{_module.name}")).values():
            if isinstance(_value, Command):
                main.add_command(_value)
