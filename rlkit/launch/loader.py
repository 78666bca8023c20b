"""Hydra's config loader, taught rlkit's slots and error messages.

It overrides private methods, which is why Hydra is held to 1.3.
"""

import difflib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlkit.config import passed
from rlkit.core.errors import ConfigError, suggest
from rlkit.launch import merging
from rlkit.launch.concealing import protect
from rlkit.run.size_defaults import apply_length_defaults, apply_size_defaults

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel, or a checkout
MISTAKE = "_mistake"  # where a sweep's job that could not be composed carries the reason


class Loader(ConfigLoaderImpl):
    composed: DictConfig | None = None  # what the next call returns, where the caller has already asked for the same
    on_job: Callable[[DictConfig], None] | None = None  # told of each job of a sweep as it is composed
    _user_keys: set[str]  # those whose values come from the user, and not from rlkit's own files

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        if self.composed is not None:
            config, self.composed = self.composed, None
            return config
        try:
            parsed = OverridesParser.create().parse_overrides(overrides)
            for override in parsed:
                if isinstance(override._value, QuotedString) and override._value.text.startswith(passed.VALUE):
                    override._value = passed.find(override._value.text, "overrides")
            if validate_sweep_overrides:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
            values = [override for override in parsed if self._sets_a_value(override)]
            others = [str(override.input_line) for override in parsed if override not in values]
            config = self._load_configuration_impl(config_name, others, run_mode, from_shell, False)
            for override in values:
                self._apply(override, config)
                self._user_keys |= set(_keys({override.key_or_group: override.value()}))
            if run_mode is RunMode.RUN:
                apply_size_defaults(config, self._user_keys)
                apply_length_defaults(config, self._user_keys)
            _record(config, [override for override in parsed if not override.is_hydra_override()])
            if (output_dir := config.get("output_dir")) is not None:
                config.hydra.run.dir = config.hydra.sweep.dir = str(Path(str(output_dir)).expanduser())
            protect(config, parsed)
        except (HydraException, OmegaConfBaseException, YAMLError, OSError, ValueError, RecursionError) as error:
            raise ConfigError(_explain(error)) from None
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Hydra composes every job before it runs any, so a mistake is kept for its own job to report."""
        try:
            config = super().load_sweep_config(master_config, sweep_overrides)
        except ConfigError as error:
            config = master_config.copy()
            _record(config, OverridesParser.create().parse_overrides(sweep_overrides))
            with open_dict(config):
                config[MISTAKE] = str(error).encode()  # as bytes, which are never read as an interpolation
        if self.on_job:
            self.on_job(config)
        return config

    def _compose_config_from_defaults_list(self, defaults: list[Any], repo: Any) -> DictConfig:
        """Whatever the primary config is, it lies over the built-in values. So a saved one outlives new keys."""
        config = OmegaConf.create()
        base = OmegaConf.load(CONF / "config.yaml")
        assert isinstance(base, DictConfig)
        del base["defaults"]
        ours = [default for default in defaults if not default.package.startswith("hydra")]
        config.merge_with(super()._compose_config_from_defaults_list([d for d in defaults if d not in ours], repo))
        merging.merge_file(config, base)
        self._user_keys = set()
        for default in ours:
            layer = super()._compose_config_from_defaults_list([default], repo)
            keys = set(_keys(OmegaConf.to_container(layer)))
            is_built_in = repo.load_config(default.config_path).provider == "main"
            self._user_keys = self._user_keys - keys if is_built_in else self._user_keys | keys
            try:
                merging.merge_file(config, layer)
            except OmegaConfBaseException as error:
                raise ConfigError(f"In {default.config_path}.yaml: {_explain(error)}") from None
        return config

    def is_group(self, override: Override) -> bool:
        return self.repository.group_exists(override.key_or_group) and not isinstance(override._value, dict)

    def _sets_a_value(self, override: Override) -> bool:
        return not (self.is_group(override) or override.is_hydra_override() or override.is_sweep_override())

    def _apply(self, override: Override, config: DictConfig) -> None:
        key, value = override.key_or_group, override.value()
        parent, _, name = key.rpartition(".")
        adds_entries = override.is_add() and key in merging.SLOTS and isinstance(value, dict)
        if override.is_delete() and key in merging.SLOTS:
            merging.assign(config, key, {})
        elif override.is_delete() and parent == merging.REWARDS and merging.reward_entry(config, name) != name:
            with open_dict(config):
                del config.task.rewards[merging.reward_entry(config, name)]
        elif override.is_add() and key == merging.REWARDS and isinstance(value, dict):
            with open_dict(config):
                config.task.rewards.merge_with({merging.reward_entry(config, each): value[each] for each in value})
        elif isinstance(value, dict) and key in ("algorithm", "task"):
            with open_dict(config):
                merging.merge_file(config, OmegaConf.create({key: value}))
        elif not (adds_entries or override.is_delete()) and (merging.is_open(key) or merging.is_schedule(key, value)):
            merging.assign(config, key, value)
        else:
            if not (override.is_add() or override.is_force_add() or merging.is_open(key)):
                _check_known(key, config)
            self._apply_overrides_to_config([override], config)


def _check_known(key: str, config: DictConfig) -> None:
    parent, _, last = key.rpartition(".")
    section = OmegaConf.select(config, parent, throw_on_resolution_failure=False)
    if not isinstance(section, DictConfig) or last not in list(section):
        known = _keys(OmegaConf.to_container(config))
        elsewhere = sorted((name for name in known if name.rpartition(".")[2] == last), key=lambda n: n.count("."))
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.85) or elsewhere
        raise ConfigError(f"{key}: unknown key. {suggest(nearest[0] if nearest else key, known)}")


def _keys(values: Any, prefix: str = "") -> list[str]:
    items = values.items() if isinstance(values, dict) else ()
    children = {f"{prefix}{name}": value for name, value in items if name != "hydra"}
    return [each for key, value in children.items() for each in (key, *_keys(value, f"{key}."))]


def _record(config: DictConfig, overrides: list[Override]) -> None:
    """Tell Hydra the job's overrides, which its sweepers and directory patterns read."""
    naming = config.hydra.job.config.override_dirname
    config.hydra.overrides.task = [override.input_line for override in overrides]
    config.hydra.job.override_dirname = get_overrides_dirname(
        overrides, naming.exclude_keys, naming.item_sep, naming.kv_sep
    )


def _explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group.startswith("model/"):
            return f"model: that is not one of the group's files. Use model.path={group.removeprefix('model/')}/{name}."
        if not group:
            return f"There is no config file {name.removesuffix('.yaml')}.yaml. Name its folder with --config-dir."
        hint = suggest(name, error.options or [])
        return f"{group}: there is no '{name}'. {hint} Your own is found with --config-dir."
    text = str(error).strip() or str(error.__cause__)
    if "No match in the defaults list" in text:
        return f"{text.splitlines()[0]} The groups of a saved config are already composed: change its keys instead."
    if isinstance(error, HydraException) and isinstance(error.__cause__, OmegaConfBaseException):
        text += f": {error.__cause__}"
    return re.sub(r"\n\s+(object_type|reference_type)=.*", "", text)
