"""What a run shows. Everything is printed as plain text: a model's output is never markup or a control sequence."""

import html
import logging
import math
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column, Table
from rich.text import Text

from rlkit.core import secrets
from rlkit.core.errors import RunError
from rlkit.core.ratings import ratings_in
from rlkit.records.metrics import Metrics, is_from_data

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LIBRARIES = ("transformers", "huggingface_hub", "datasets", "math_verify", "torch", "ray", "hydra")
_TABLE_WIDTH = 10_000  # the terminal wraps a long line, so that a path in it can still be copied
_COLUMNS = (
    ("reward/mean", "reward {:+.3f}"),
    ("accuracy", "correct {:4.0%}"),
    ("response/length_mean", "length {:.1f}"),
    ("time/tokens_per_second", "{:.0f} tokens/s"),
)
_COLUMNS_OF_DATA = (
    ("loss/total", "loss {:.4f}"),
    ("dpo/margin", "margin {:+.3f}"),
    ("dpo/accuracy", "right order {:4.0%}"),
    ("epoch", "epoch {:.2f}"),
    ("time/tokens_per_second", "{:.0f} tokens/s"),
)


def plain(text: str, style: str = "") -> Text:
    """Control characters, and those that the terminal's encoding lacks, are shown as escapes."""
    encoding = sys.stdout.encoding or "utf-8"
    visible = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], secrets.hidden(text))
    return Text(visible.encode(encoding, "backslashreplace").decode(encoding), style=style)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """How every command ends on an error that the user can act on: with its message and status, and no traceback."""
    try:
        yield
    except RunError as error:
        print_error(error)
        sys.exit(error.exit_status)


def print_error(error: Exception) -> None:
    Console(stderr=True, soft_wrap=True).print(plain("error: ", "bold red") + plain(str(error)))


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the libraries' warnings and progress bars for the length of a run. Their errors still show."""
    from huggingface_hub.utils import disable_progress_bars
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    disable_progress_bars()
    with warnings.catch_warnings(), ExitStack() as afterwards:
        for name in _LIBRARIES:
            logger = logging.getLogger(name)
            afterwards.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            warnings.filterwarnings("ignore", module=rf"{name}(\.|$)")
        # Saving a model imports DeepSpeed if it is installed, which then sets its own level and talks about hardware.
        logging.getLogger("DeepSpeed").addFilter(_is_error)
        afterwards.callback(logging.getLogger("DeepSpeed").removeFilter, _is_error)
        yield


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


class NotebookBar:
    """One output of the cell, which is replaced as the run goes on. It needs no widget extension."""

    def __init__(self) -> None:
        self._output: Any = None
        self._due = 0.0

    @contextmanager
    def shown(self) -> Iterator[None]:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)
        try:
            yield
        finally:
            self._output.update({"text/plain": ""}, raw=True)
            self._output = None

    def update(self, done: float, total: float | None, text: str) -> None:
        """While steps are under way, a few times a second at most, or Jupyter would drop the cell's output."""
        if self._output and (not total or time.monotonic() >= self._due):
            self._due = time.monotonic() + 0.2 * bool(total)
            amount = f' value="{done:g}" max="{total:g}"' if total else ""
            page = f"<progress{amount}></progress> <code>{html.escape(text)}</code>"
            self._output.update({"text/html": page, "text/plain": text}, raw=True)


class Terminal:
    """A line for each step, and on a terminal or in a notebook a live bar."""

    def __init__(self) -> None:
        self._cell = NotebookBar() if Console().is_jupyter else None
        # In a notebook, rich would make each line an output of its own.
        self.console = Console(highlight=False, soft_wrap=True, force_jupyter=False)
        columns = SpinnerColumn(), BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=4, speed_estimate_period=math.inf
        )
        self._task = self._bar.add_task("", total=None)
        self._status = ""

    def live(self) -> AbstractContextManager[object]:
        return self._cell.shown() if self._cell else self._bar if self.console.is_terminal else nullcontext()

    def say(self, text: str = "", style: str = "") -> None:
        self.console.print(plain(text, style))

    def warn(self, text: str) -> None:
        self.console.print(plain("warning: ", "yellow") + plain(text))

    def table(self, rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> None:
        columns = [Column(plain(name)) for name in header]
        table = Table(*columns, box=None, show_header=bool(header), padding=(0, 0, 0, 2))
        for label, *cells in rows:
            table.add_row(plain(label, "cyan"), *map(plain, cells))
        for segments in self.console.render_lines(table, self.console.options.update_width(_TABLE_WIDTH), pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self.console.print(line)

    def working_on(self, activity: str) -> None:
        self._bar.update(self._task, description=f"{self._status}{activity}", refresh=self._bar.live.is_started)
        if self._cell:
            task = self._bar.tasks[0]
            self._cell.update(task.completed, task.total, secrets.hidden(task.description))

    def begin_step(self, step: int, steps: int) -> None:
        self._bar.update(self._task, total=steps, completed=step - 1)
        self._bar.advance(self._task, 0)  # so that the time left is known after one step

    def step(self, step: int, steps: int, metrics: Metrics) -> None:
        self._bar.advance(self._task)
        left = timedelta(seconds=self._bar.tasks[0].time_remaining or 0)
        columns = _COLUMNS_OF_DATA if is_from_data(metrics) else _COLUMNS
        figures = [form.format(metrics[name]) for name, form in columns if name in metrics]
        figures[1:1] = [f"{name} {mean:.2f}" for name, mean in ratings_in(metrics).items()]
        self.say("  ".join([f"step {step:>{len(str(steps))}}/{steps}", *figures, f"{left} left"]))
        self._status = f"step {step}/{steps}  {left} left  "
