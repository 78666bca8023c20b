"""The page: a template, Plotly, and the runs as JSON, which its script only ever shows as text."""

import base64
import hashlib
import json
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from rlkit.core import secrets
from rlkit.records.bottleneck import bottleneck
from rlkit.records.diagnosis import Diagnosis
from rlkit.records.report.runs import Run, by_setting, differing_keys
from rlkit.records.report.samples import SamplePicker
from rlkit.records.result import Result

PHASES = ("rollout", "credit", "update", "drain", "publish")
_MARKS, _HEAD_BYTES = (b"<title>rlkit report</title>", b"default-src 'none'; script-src 'sha256-"), 1024


def page(runs: list[Run]) -> str:
    picker, keys = SamplePicker(len(runs)), differing_keys(runs)
    data = {
        "keys": [key for key in keys if key != "seed"],
        "settings": [_setting(own) for own in by_setting(runs)],
        "runs": [_run(run) | {"samples": picker.steps(run.folder)} for run in runs],
        "images": picker.images,
    }
    assets = files("rlkit.records.report")
    scripts = {"plotly": get_plotlyjs(), "script": (assets / "page.js").read_text("utf-8")}
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{each}'" for each in hashes),
        data=json.dumps(secrets.hidden(data), separators=(",", ":")).replace("<", "\\u003c"),
    )


def may_replace(path: Path) -> bool:
    """Whether it is an earlier report, or holds nothing."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or all(mark in head for mark in _MARKS)


def _run(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "seed": run.config.get("seed"),
        "step": run.lines[-1]["step"] if run.lines else 0,
        "steps": run.config.get("trainer.steps"),
        "findings": [asdict(finding) for finding in Diagnosis(run.lines).findings.values()],
        "bottleneck": str(bottleneck(run.lines) or ""),
    }


def _setting(runs: list[Run]) -> dict[str, Any]:
    values: dict[str, dict[float, list[float]]] = {}
    for line in (line for run in runs for line in run.lines):
        for name, value in line.items():
            values.setdefault(name, {}).setdefault(line["step"], []).append(value)
    values.pop("step", None)
    chosen = runs[0].config.get("log.final_metric", "null")
    metric = Result(None, [line for run in runs for line in run.lines], None if chosen == "null" else chosen).metric
    timed = {phase: values.get(f"time/{phase}") for phase in PHASES}
    return {
        "runs": [run.name for run in runs],
        "config": runs[0].config,
        "metric": metric,
        "finals": [run.lines[-1][metric] for run in runs if run.lines and metric in run.lines[-1] and _has_ended(run)],
        "curves": {name: _curve(by_step) for name, by_step in values.items()},
        "seconds": {phase: fmean(map(fmean, own.values())) for phase, own in timed.items() if own},
    }


def _has_ended(run: Run) -> bool:
    """At its last step, or early with its model exported."""
    step = run.lines[-1]["step"]
    return str(step) == run.config.get("trainer.steps") or 0 < step == run.folder.model.step


def _curve(by_step: dict[float, list[float]]) -> dict[str, list[float]]:
    """At each step, over the seeds that have reached it."""
    steps = sorted(by_step)
    figures: dict[str, Any] = {"mean": fmean}
    if max(map(len, by_step.values())) > 1:
        figures |= {"low": min, "high": max}
    return {"steps": steps} | {name: [float(f"{of(by_step[s]):.5g}") for s in steps] for name, of in figures.items()}
