"""A run's checkpoints on disk. Each appears only once it is whole, and its manifest shows whether it still is."""

import hashlib
import json
import re
import shutil
from collections.abc import Awaitable, Callable, Container
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from rlkit.core.files import read_versioned, sync

FORMAT = 1
MANIFEST = "manifest.json"
_WHOLE = re.compile(r"step_([1-9]\d*)")
_TRANSIENT = re.compile(r"step_\d+\.(partial|expired)")
_THREADS = 8


class CheckpointStore:
    def __init__(self, run: Path) -> None:
        self.root = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.root / f"step_{step}"

    def steps(self) -> list[int]:
        found = (_WHOLE.fullmatch(path.name) for path in self.root.glob("step_*") if path.is_dir())
        return sorted(int(match[1]) for match in found if match)

    def latest(self) -> tuple[int | None, dict[int, str]]:
        """The last whole checkpoint's step, and what is wrong with each later one."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            if (problem := damage(self.path(step))) is None:
                return step, damaged
            damaged[step] = problem
        return None, damaged

    async def write(self, step: int, fill: Callable[[Path], Awaitable[None]]) -> None:
        partial = self.path(step).with_suffix(".partial")
        try:
            partial.mkdir(parents=True)
            await fill(partial)
            names = sorted(_files(partial))
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(sync, [partial / name for name in names]))
                files = dict(zip(names, pool.map(_describe, [partial / name for name in names]), strict=True))
            (partial / MANIFEST).write_text(json.dumps({"format": FORMAT, "step": step, "files": files}, indent=1))
            sync(partial / MANIFEST)
            for folder in {(partial / name).parent for name in names} | {partial}:
                sync(folder)
            partial.rename(self.path(step))
            sync(self.root)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int, spared: Container[int | None] = ()) -> None:
        """Delete all but the last `keep`, or none if that is 0. One that holds anyone else's file stays."""
        for step in self.steps()[:-keep]:
            path = self.path(step)
            manifest = read_manifest(path)
            if step in spared or not manifest or path.is_symlink():
                continue
            if _files(path) <= {MANIFEST, *manifest["files"]}:
                shutil.rmtree(path.rename(path.with_suffix(".expired")))  # half deleted, it would look damaged

    def clear_leftovers(self) -> None:
        """Of a process that died as it wrote or deleted one."""
        for path in self.root.glob("step_*"):
            if _TRANSIENT.fullmatch(path.name):
                shutil.rmtree(path)

    def set_aside(self, step: int) -> Path:
        """A damaged checkpoint makes way for a new one of its step, and is never deleted."""
        names = (self.path(step).with_suffix(f".damaged{number or ''}") for number in count())
        return self.path(step).rename(next(name for name in names if not name.exists()))


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything is. It reads every byte."""
    if (manifest := read_manifest(folder)) is None:
        return f"its {MANIFEST} is missing or unreadable"
    files = manifest["files"]
    if missing := sorted(files.keys() - _files(folder)):
        return f"{missing[0]} is missing"

    def problem(name: str) -> str | None:
        try:
            return None if _describe(folder / name) == files[name] else f"{name} has changed since it was written"
        except PermissionError:  # which is no fault of the checkpoint's
            raise
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(problem, files)), None)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None unless this is the folder of a checkpoint."""
    manifest = read_versioned(folder / MANIFEST, "format", FORMAT, f"{folder} has checkpoint format")
    files = manifest and manifest.get("files")
    return manifest if files and isinstance(files, dict) else None


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_64)  # type: ignore[arg-type]
        return {"bytes": file.tell(), "xxh3_64": digest.hexdigest()}
