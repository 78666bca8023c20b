"""A run's TensorBoard events."""

import os
import struct
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from rlkit.core import secrets
from rlkit.core.trace import Trace
from rlkit.records.metrics import Metrics

_HEADER, _FOOTER = struct.Struct("<QI"), 4  # a record is its length, a checksum, the event, and a checksum


class Board:
    def __init__(self, path: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(path))

    def scalars(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.flush()

    def flush(self) -> None:
        self.writer.flush()

    def sample(self, step: int, name: str, trace: Trace) -> None:
        """TensorBoard renders Markdown, so the text goes in an indented code block, which no content can close."""
        verdict = f"answer: {trace.task.answer}; scores: {trace.scores}"
        text = secrets.hidden(f"{trace.prompt}\n--- response ---\n{trace.response}\n--- {verdict}")
        self.writer.add_text(name, textwrap.indent("\n".join(text.splitlines()), "    ", lambda _: True), step)
        for number, image in enumerate(trace.task.images, 1):
            self.writer.add_image(f"{name}/image_{number}", np.array(image.thumbnail(512)), step, dataformats="HWC")

    def close(self) -> None:
        with suppress(OSError):  # the write that failed has been reported
            self.writer.close()


def cut_events(path: Path, stays: Callable[[int, str], bool]) -> None:
    """End each file before the first event that does not stay, by its step and tag.

    Readers of these files do not agree on what a restart marker hides, so the events themselves must go.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    for events in path.glob("events.out.tfevents.*"):
        size, end = events.stat().st_size, 0
        with events.open("rb") as file:
            while end + _HEADER.size <= size:
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                following = end + _HEADER.size + length + _FOOTER
                try:
                    event = Event.FromString(file.read(length)) if following <= size else None
                except DecodeError:
                    break
                if event is None or not all(stays(event.step, value.tag) for value in event.summary.value):
                    break
                end = file.seek(following)
        if end:
            os.truncate(events, end)
        else:
            events.unlink()
