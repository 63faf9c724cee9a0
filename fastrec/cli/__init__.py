"""The `fastrec` command. Torch loads inside the commands, so that --help is quick."""

import signal
import sys
import warnings

import typer

from fastrec.cli import choosing, profiling, serving, training
from fastrec.cli.shared import with_groups
from fastrec.text import shown

app = typer.Typer(
    help="Predict the next item of a session.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(choosing.demo, choosing.stats, choosing.compare, training.train, choosing.evaluate),
    *(serving.recommend, serving.explain, training.transfer, serving.export, profiling.profile),
):
    app.command()(with_groups(command))


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {shown(message)}\n"
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False) or 0)
    except Exception as error:
        message = getattr(error, "format_message", error.__str__)()  # typer's own have the first
        sys.exit(f"error: {shown(message or type(error).__name__)}")
