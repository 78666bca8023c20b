"""Install a vLLM that runs on this machine's CPU: the makers' wheel, their CPU kernels, and a platform plugin.

    python -m tools.vllm_cpu.install CACHE_DIR

It runs vLLM's real front end, scheduler, prefix cache, model code and weight loading. It does not run the GPU
model runner, NCCL, CUDA IPC or sleep mode. The downloads and the compiled kernels are kept in CACHE_DIR.
"""

import email
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

from tools.vllm_cpu.kernels import compile_kernels

VERSION = "0.35.0"
WHEEL = f"vllm-{VERSION}-cp38-abi3-manylinux_2_28_x86_64.whl"
SOURCE = f"vllm-{VERSION}.tar.gz"
SHA256 = {
    WHEEL: "c1d271311e83a8272ef2b596f28f1145599dde26acdcc38046bb306fc762475b",
    SOURCE: "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a",
}
# Requirements of the wheel that need CUDA, or would replace the installed PyTorch.
FOR_GPUS = re.compile(
    "torch|nvidia|nvtx|pynv|flashinfer|apache-tvm|tilelang|quack|tokenspeed|humming|fastsafetensors|instanttensor", re.I
)
HERE = Path(__file__).resolve().parent
CONSTRAINTS = HERE.parents[1] / "constraints.txt"


def obstacle() -> str | None:
    """Why it cannot be installed on this machine, if it cannot."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "vLLM's CPU kernels are built on x86-64 Linux only"
    if "avx2" not in Path("/proc/cpuinfo").read_text():
        return "vLLM's CPU kernels need a processor with AVX2"
    return None if shutil.which("g++") else "building vLLM's CPU kernels needs g++"


def install(cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    wheel = _fetch(cache, WHEEL, "--only-binary=:all:")
    _pip("install", "-c", CONSTRAINTS, *_cpu_requirements(wheel))
    _pip("install", "--no-deps", wheel)
    _pip("uninstall", "-y", "triton")  # xgrammar brings the CUDA one, which vLLM would then try to use
    with tempfile.TemporaryDirectory() as scratch:
        plugin = shutil.copytree(HERE / "plugin", Path(scratch, "plugin"))
        shutil.copy(_kernels(cache), plugin / "rlkit_vllm_cpu/kernels.so")
        _pip("install", "--no-deps", "--force-reinstall", plugin)


def _kernels(cache: Path) -> Path:
    recipe = hashlib.sha256((HERE / "kernels.py").read_bytes()).hexdigest()[:8]
    library = cache / f"kernels-vllm{VERSION}-torch{version('torch')}-{recipe}.so"
    if library.exists():
        return library
    print("Compiling vLLM's CPU kernels. This takes a few minutes, once.", flush=True)
    # pip reads a source package's metadata even to download it, and vLLM's needs these.
    _pip("install", "setuptools>=78.1.1,<81", "setuptools-scm", "setuptools-rust", "wheel")
    archive = _fetch(cache, SOURCE, "--no-binary=vllm", "--no-build-isolation")
    with tempfile.TemporaryDirectory(dir=cache) as scratch, tarfile.open(archive) as tar:
        work = Path(scratch)
        members = [member for member in tar if re.match(r"[^/]+/(csrc|cmake)/", member.name)]
        tar.extractall(work, members, filter="data")
        compile_kernels(work / f"vllm-{VERSION}", work, work / library.name)
        (work / library.name).rename(library)
    return library


def _fetch(cache: Path, name: str, *options: str) -> Path:
    """pip checks the hash before it runs anything in the file."""
    file = cache / name
    if not file.exists() or hashlib.sha256(file.read_bytes()).hexdigest() != SHA256[name]:
        file.unlink(missing_ok=True)
        (pin := cache / "pin.txt").write_text(f"vllm=={VERSION} --hash=sha256:{SHA256[name]}\n")
        metadata_only = {"VLLM_VERSION_OVERRIDE": VERSION, "VLLM_TARGET_DEVICE": "empty"}
        _pip("download", "--no-deps", "--require-hashes", *options, "-d", cache, "-r", pin, env=metadata_only)
    return file


def _cpu_requirements(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        metadata = email.message_from_bytes(archive.read(f"vllm-{VERSION}.dist-info/METADATA"))
    return [
        line for line in metadata.get_all("Requires-Dist", []) if "extra ==" not in line and not FOR_GPUS.match(line)
    ]


def _pip(*arguments: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], check=True, env={**os.environ, **(env or {})})


if __name__ == "__main__":
    if reason := obstacle():
        print(f"Not installing vLLM: {reason}. The tests that need it will be skipped.")
    else:
        install(Path(sys.argv[1]).expanduser().resolve())
