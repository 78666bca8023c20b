"""Compiling vLLM's AVX2 kernels from its source package, with nothing but g++ and PyTorch's headers."""

import re
import runpy
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

HEAD_SIZES = [32, 64, 128]  # each one is compiled separately, so only the common ones are
HOT = ("cpu_attn", "sampling_kernels")  # the rest compile faster at -O1
JOBS = 2  # each takes about 2 GiB


def compile_kernels(source: Path, work: Path, library: Path) -> None:
    """Build `library` from the unpacked source package, which is left as it is."""
    torch = Path(str(distribution("torch").locate_file("torch")))
    includes = [work, source / "csrc/cpu", source / "csrc", sysconfig.get_paths()["include"]]
    includes += [torch / "include", torch / "include/torch/csrc/api/include"]
    defines = ["NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"]
    defines += ["TORCH_EXTENSION_NAME=_C", "Py_LIMITED_API=3"]
    flags = ["-std=gnu++20", "-O2", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-w"]
    flags += [f"-D{name}" for name in defines] + [f"-I{folder}" for folder in includes]

    _write_attention_dispatch(source, work)
    common = work / "common.h"
    common.write_text("".join(f"#include <{name}>\n" for name in ("torch/all.h", "torch/library.h", "immintrin.h")))
    _gxx(*flags, "-x", "c++-header", common, "-o", work / "common.h.gch")

    def compile_one(unit: Path) -> Path:
        target = work / f"{unit.stem}.o"
        _gxx(*flags, "-O2" if unit.stem in HOT else "-O1", "-include", common, "-c", unit, "-o", target)
        return target

    with ThreadPoolExecutor(JOBS) as pool:
        objects = list(pool.map(compile_one, _units(source, work)))
    links = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10", "-Wl,-rpath,$ORIGIN/../torch/lib"]
    _gxx("-shared", "-s", "-fopenmp", *objects, *links, "-o", library)


def _units(source: Path, work: Path) -> list[Path]:
    """vLLM's own AVX2 list without oneDNN (it then uses F.linear), plus the kernels of its Triton-free runner."""
    cmake = (source / "cmake/cpu_extension.cmake").read_text()
    listed = cmake.partition("set(VLLM_EXT_SRC_AVX2")[2].partition(")")[0]
    names = [name for name in re.findall(r'"(csrc/.+?)"', listed) if "dnnl" not in name and "bindings" not in name]
    names += ["csrc/cpu/block_table.cpp", "csrc/cpu/input_batch.cpp"]
    return [*(source / name for name in names), _bindings_without_onednn(source, work)]


def _bindings_without_onednn(source: Path, work: Path) -> Path:
    text = (source / "csrc/cpu/torch_bindings.cpp").read_text()
    section = text.index("  // Helper function to release oneDNN")
    condition = text.rindex("\n#if ", 0, section)
    (bindings := work / "torch_bindings.cpp").write_text(f"{text[:condition]}\n#if 0\n{text[section:]}")
    return bindings


def _write_attention_dispatch(source: Path, work: Path) -> None:
    """The header that vLLM's CMake build would generate, for fewer head sizes and no fp8 cache."""
    generate = runpy.run_path(str(source / "csrc/cpu/generate_cpu_attn_dispatch.py"))["generate_header_file"]
    generate.__globals__.update(HEAD_DIMS_32=HEAD_SIZES, HEAD_DIMS_16=[], ISA_FOR_FP8=[])
    (work / "cpu_attn_dispatch_generated.h").write_text(generate())


def _gxx(*arguments: str | Path) -> None:
    subprocess.run(["g++", *arguments], check=True)
