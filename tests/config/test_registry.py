import subprocess
import sys
from dataclasses import dataclass, field

import pytest

import rlkit
from rlkit.config import registry
from rlkit.config.plugins import load_plugins
from tests.support.build import LIMITS, wait


@pytest.fixture
def things():
    return registry.Registry("thing")


def bind(things, name, **parameters):
    return things.build({name: parameters}, "slot", LIMITS)[0]


def test_keyword_only_arguments_are_the_typed_config(things):
    @things("scale")
    def scale(x, *, by: float = 2.0, schema: str = "plain", ramp: rlkit.Schedule = 1.0):
        return x * by * ramp.at(0.5)

    assert bind(things, "scale")(3) == 6
    assert bind(things, "scale", by=4, schema="x", ramp={"linear": [[0, 0], [1, 1]]})(3) == 6
    with pytest.raises(rlkit.ConfigError, match=r"slot.scale.byy: unknown key. Did you mean 'by'"):
        bind(things, "scale", byy=1)
    with pytest.raises(rlkit.ConfigError, match=r"slot.scale.by: should be a valid number"):
        bind(things, "scale", by="much")


def test_a_parameter_without_a_default_must_be_given(things):
    things("needy")(lambda x, *, size: size)
    with pytest.raises(rlkit.ConfigError, match=r"slot.needy.size: has no value"):
        bind(things, "needy")


def test_the_context_goes_only_to_a_component_that_declares_it(things):
    things("alone")(lambda x: x)
    things("aware")(lambda x, context: (x, context))
    assert bind(things, "alone")(1, "context") == 1
    assert bind(things, "aware")(1, "context") == (1, "context")


def test_a_component_may_be_async(things):
    @things("later")
    async def later(x, *, plus: int = 1):
        return x + plus

    assert wait(bind(things, "later").run(1)) == 2


@pytest.mark.parametrize("decorate", [dataclass, lambda cls: cls])
def test_a_class_is_configured_by_its_fields_and_each_run_has_its_own_instance(things, decorate):
    @things("counter")
    @decorate
    class Counter:
        step: int = 1
        seen: list = field(default_factory=list)

        def __call__(self, x):
            self.seen.append(x)
            return self.step * len(self.seen)

    first = bind(things, "counter", step=5)
    assert [first("a"), first("b"), bind(things, "counter")("c")] == [5, 10, 1]


def test_a_name_cannot_be_taken_from_another_definition():
    with pytest.raises(rlkit.ConfigError, match=r"'grpo' is registered by both rlkit.algorithm.advantages.grpo"):
        rlkit.advantage("grpo")(lambda group: None)


def test_a_plugin_file_runs_anew_for_each_job_and_shadows_no_module(tmp_path):
    for name, value in (("json.py", 1), ("json.py", 2), ("other.py", 3)):
        (plugin := tmp_path / name).write_text(f"import rlkit\nrlkit.reward('edited')(lambda trace: {value})")
        load_plugins([str(plugin), str(plugin)])
        assert bind(registry.reward, "edited")(None) == value
    assert hasattr(sys.modules["json"], "loads")


def test_a_parameter_that_lacks_its_star_is_not_handed_the_context(things):
    things("starless")(lambda group, strict=False: strict)
    with pytest.raises(rlkit.ConfigError, match="'strict' must be keyword-only"):
        bind(things, "starless")


def test_an_installed_package_registers_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "shipped.py").write_text("import rlkit\nrlkit.filter('shipped')(lambda group: True)")
    (info := tmp_path / "shipped-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shipped\nVersion: 1")
    (info / "entry_points.txt").write_text("[rlkit.plugins]\nshipped = shipped")
    monkeypatch.syspath_prepend(tmp_path)
    load_plugins([])
    assert "shipped" in registry.filter.entries


def test_a_broken_plugin_is_named_with_its_line(tmp_path):
    (tmp_path / "broken.py").write_text("\nimport no_such_module")
    with pytest.raises(rlkit.ConfigError, match=r"no_such_module.*broken.py, line 2"):
        load_plugins([str(tmp_path / "broken.py")])


def test_importing_rlkit_loads_no_heavy_library():
    code = "import sys, rlkit.__main__; print({'torch', 'transformers', 'ray', 'deepspeed', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
