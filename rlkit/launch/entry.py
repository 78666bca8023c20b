"""From command-line arguments to one job or a sweep."""

import argparse
import errno
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlkit.config.passed import passing
from rlkit.config.plugins import config_folders
from rlkit.core import secrets
from rlkit.core.errors import ConfigError, Interrupted, RunError
from rlkit.launch.arguments import Overrides, Rewards, command_line
from rlkit.launch.concealing import concealed
from rlkit.launch.job_folders import Flat, JobFolders
from rlkit.launch.loader import CONF, MISTAKE, Loader
from rlkit.launch.quoting import quoted
from rlkit.launch.sweep import Sweep, check_sweeps_folder
from rlkit.records.checkpoint.experiment import flat
from rlkit.records.result import Result
from rlkit.records.terminal import Terminal
from rlkit.run.entry import run, score

_QUIET = ["hydra/job_logging=none", "hydra/hydra_logging=none"]  # Hydra leaves the process's logging alone


def launch(arguments: Sequence[str]) -> int:
    """Do what a command line says, and return the exit status."""
    with concealed(arguments), _folder_errors():
        parser, args = _parse(arguments)
        hydra, name = _hydra(args), args.config_name
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, args.overrides)
        elif args.shell_completion:
            hydra.shell_completion(name, args.overrides)
        elif args.multirun or hydra.get_mode(name, args.overrides) is RunMode.MULTIRUN:
            return _sweep(hydra, name, args.overrides)
        else:
            _run_one(hydra, name, args.overrides)
    return 0


def launch_one(overrides: Overrides, data: Any = None, eval_data: Any = None, rewards: Rewards | None = None) -> Result:
    arguments, objects = command_line(overrides, data, eval_data, rewards)
    with concealed(arguments), _folder_errors(), passing(objects):
        _, args = _parse(arguments)
        if args.multirun:
            raise ConfigError("rlkit.train runs one job. Call it in a loop, or sweep with `python -m rlkit -m`.")
        return _run_one(_hydra(args), args.config_name, args.overrides)


def score_replies(
    overrides: Overrides, replies: Sequence[str], data: Any, rewards: Rewards | None
) -> list[dict[str, float | None]]:
    arguments, objects = command_line(overrides, data, None, rewards)
    with concealed(arguments), _folder_errors(), passing(objects):
        return score(compose([*arguments, "trainer.steps=0"]), replies)  # with no steps, no model's size is looked up


def compose(arguments: Sequence[str]) -> dict[str, Any]:
    """The config that these arguments give."""
    with concealed(arguments):
        _, args = _parse(arguments)
        return _resolved(_hydra(args).compose_config(args.config_name, args.overrides, RunMode.RUN))


def _parse(arguments: Sequence[str]) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = get_args_parser()
    parser.prog = "rlkit"
    parser.set_defaults(config_name="config")
    args = parser.parse_intermixed_args(list(arguments))
    if not args.shell_completion:
        args.overrides = [quoted(override, sweeping=args.multirun) for override in args.overrides]
    return parser, args


def _hydra(args: argparse.Namespace) -> Hydra:
    """The user's folders come before the built-in one, so that a run's saved `config.yaml` is the one found."""
    version.setbase("1.3")
    search_path = create_config_search_path(f"file://{CONF}")
    for folder in config_folders():
        search_path.append("plugin", f"file://{folder}", SearchPathQuery(provider="main"))
    for folder in (Path(name).expanduser().resolve() for name in (args.config_path, args.config_dir) if name):
        if not folder.is_dir():
            raise ConfigError(f"There is no config folder {folder}.")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
    return Hydra("rlkit", Loader(search_path))


def _resolved(config: DictConfig) -> dict[str, Any]:
    if "hydra" in config:
        config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    if MISTAKE in config:
        raise ConfigError(config[MISTAKE].decode())
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        if unset := re.search(r"Environment variable '(.*)' not found", str(error)):
            problem = f"the environment variable {unset[1]} is not set. Set it, or give that key a value."
        raise ConfigError(f"{error.full_key}: {problem}") from None
    return values


def _run_one(hydra: Hydra, name: str, overrides: list[str]) -> Result:
    overrides, loader = [*_QUIET, *overrides], cast(Loader, hydra.config_loader)
    loader.composed = hydra.compose_config(name, overrides, RunMode.RUN)
    existed = Path(loader.composed.hydra.run.dir).exists()

    def job(config: DictConfig) -> Result | RunError:
        try:
            with _resumable(folder := Path(HydraConfig.get().runtime.output_dir)):
                return _job(config, folder, keep_folder=existed)
        except RunError as error:  # raised through Hydra, it would get a line of Hydra's above it
            return error

    outcome = hydra.run(name, job, overrides, False).return_value
    if isinstance(outcome, RunError):
        raise outcome
    return outcome


def _job(config: DictConfig, folder: Path, *, keep_folder: bool = False) -> Result:
    try:
        return run(_resolved(config), folder)
    finally:
        if not keep_folder:
            with suppress(OSError):  # Hydra made it, and it is only removed if the job wrote nothing
                folder.rmdir()


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        Terminal().say(f"To resume, run the same command with {shlex.quote(f'output_dir={folder.absolute()}')}")
        raise


@contextmanager
def _folder_errors() -> Iterator[None]:
    try:
        yield
    except HydraException as error:
        raise ConfigError(str(error)) from None
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTDIR, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
            raise
        raise ConfigError(
            f"Cannot use {error.filename}: {error.strerror}. Check output_dir and the other paths."
        ) from None


def _sweep(hydra: Hydra, name: str, overrides: list[str]) -> int:
    """In an earlier sweep's folder, each job resumes the run that has its overrides."""
    master, loader = hydra.compose_config(name, overrides, RunMode.MULTIRUN), cast(Loader, hydra.config_loader)
    folder = Path(master.hydra.sweep.dir).absolute()
    check_sweeps_folder(folder)
    folders = JobFolders(folder, *_overridden_keys(master, overrides, loader))

    def note(job: DictConfig) -> None:
        with suppress(ConfigError):  # which the job reports when its turn comes
            folders.grid.append(_saved(job))

    def find(job: DictConfig) -> Path:
        own, number = Path(HydraConfig.get().runtime.output_dir), HydraConfig.get().job.num
        if own.name != str(number):  # hydra.sweep.subdir has been set
            return own
        with suppress(OSError):  # Hydra has just made it
            own.rmdir()
        return folders.find(_saved(job), number)

    loader.on_job = note
    sweep = Sweep(find, _job)
    with _resumable(folder):
        hydra.multirun(name, sweep.job, [*_QUIET, *overrides, "hydra.mode=MULTIRUN"], False)
    return sweep.conclude(folder)


def _saved(job: DictConfig) -> Flat:
    return dict(flat(secrets.stored(_resolved(job))))


def _overridden_keys(master: DictConfig, overrides: list[str], loader: Loader) -> tuple[set[str], set[str]]:
    """Those that are swept, and those that are given one value. What a group sets shows in the jobs' configs."""
    from_files = [f"{key}={values}" for key, values in (master.hydra.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create().parse_overrides([*from_files, *overrides])
    last = {override.key_or_group: override for override in parsed if not loader.is_group(override)}
    swept = {key for key, override in last.items() if override.is_sweep_override()}
    return swept, last.keys() - swept
