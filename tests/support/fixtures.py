"""The fixtures that all folders share."""

import copy
import gc
import os
from pathlib import Path

import pytest

from rlkit.launch.loader import Loader
from rlkit.records.terminal import Terminal
from rlkit.run.plan import make_plan
from tests.support import build, gradients, judging, runs
from tests.support.gpu import pretend_cuda
from tests.support.models import sight, tiny

COMPOSED = {}


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every run ends with a collection, which would otherwise go through all that the libraries have loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _built_in_files_are_merged_once():
    """Reading and merging the same built-in files again would be a third of a tiny run. Overrides apply as usual."""
    merge = Loader._load_configuration_impl

    def merged_once(loader, name, groups, *options):
        if any(source.provider in ("command-line", "plugin") for source in loader.get_sources()):
            return merge(loader, name, groups, *options)
        if (key := (name, *groups, *options)) not in COMPOSED:
            COMPOSED[key] = merge(loader, name, groups, *options), loader._user_keys
        config, loader._user_keys = copy.deepcopy(COMPOSED[key])
        config.hydra.runtime.cwd = str(Path.cwd())
        return config

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loader, "_load_configuration_impl", merged_once)
        yield


@pytest.fixture
def pretend():
    with pretend_cuda.pretend_cuda() as device:
        yield device


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """The test runs on the pretend device, and again on a real one where there is one."""
    import torch

    if request.param == "pretend":
        request.getfixturevalue("pretend")
    elif not torch.cuda.is_available():
        pytest.skip("PyTorch sees no CUDA")
    else:  # the tests' many models must not use up the variants of a compiled function
        request.getfixturevalue("monkeypatch").setattr(torch._dynamo.config, "recompile_limit", 256)
    return "cuda"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """With tied embeddings."""
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def moved_llama(llama, tmp_path_factory):
    return gradients.make_start(llama, tmp_path_factory.mktemp("moved"))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Untied, and with an output layer wider than its tokenizer."""
    return tiny.make_model(tmp_path_factory.mktemp("qwen"), "qwen3", tie_word_embeddings=False, vocab_size=320)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """With 12 tokens, so that stop ids and right answers come up often."""
    return tiny.make_model(tmp_path_factory.mktemp("toy"), tokenizer=tiny.make_tokenizer(list("abu:1234")))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Another model with the toy's tokenizer."""
    return tiny.make_model(tmp_path_factory.mktemp("teacher"), tokenizer=tiny.make_tokenizer(list("abu:1234")), seed=1)


@pytest.fixture(scope="session")
def judge(tmp_path_factory):
    return judging.make_judge(tmp_path_factory.mktemp("judge"))


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """A vision-language model of SmolVLM's family."""
    return sight.make_model(tmp_path_factory.mktemp("seer"))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    rows = [{"prompt": digit, "answer": digit, "row": row} for row, digit in enumerate("1234")]
    return runs.write_lines(tmp_path_factory.mktemp("data") / "digits.jsonl", rows)


@pytest.fixture
def job(toy, digits, tmp_path):
    """The overrides of a small job, whose folder is tmp_path / "run"."""
    return [
        f"model.path={toy}",
        f"plugins=[{runs.PLUGINS}]",
        f"output_dir={tmp_path / 'run'}",
        "cluster.device=cpu",
        "task=custom",
        f"task.train={digits}",
        "task.rewards=checksum",
        "rollout.group_size=4",
        "rollout.max_response_tokens=8",
        "trainer.prompts_per_step=2",
        "trainer.steps=2",
        "trainer.lr=1e-3",
    ]


@pytest.fixture
def plan(job, llama):
    return lambda *overrides: make_plan(build.settings(*job, f"model.path={llama}", *overrides), Terminal())


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def public_data():
    if "RLKIT_TEST_DATA" not in os.environ:
        pytest.skip("RLKIT_TEST_DATA does not name a folder of public data sets")
    return Path(os.environ["RLKIT_TEST_DATA"])
