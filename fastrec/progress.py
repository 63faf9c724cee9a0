"""The progress bar of long jobs."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TimeRemainingColumn
from rich.text import Text


class _Rate(ProgressColumn):
    def __init__(self, unit: str) -> None:
        super().__init__()
        self.unit = unit

    def render(self, task: Task) -> Text:
        return Text(f"{task.finished_speed or task.speed or 0:,.0f} {self.unit}/s")


def progress_bar(show: bool, unit: str = "targets") -> Progress:
    """A bar on stderr that shows the rate and the time left."""
    return Progress(
        "{task.description}",
        BarColumn(),
        _Rate(unit),
        TimeRemainingColumn(),
        "left",
        console=Console(stderr=True, quiet=not show, highlight=False),
        disable=not show,
        redirect_stdout=False,
        refresh_per_second=2,
    )
