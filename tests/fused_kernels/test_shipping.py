"""The worked example, and wheels with and without prebuilt kernels. Fresh interpreters only."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.fused_kernels.scene import needs_compiler
from tests.shared_data import ROOT

pytestmark = needs_compiler
EXAMPLE = ROOT / "examples" / "custom_kernel"


def python(*arguments, cwd, **env):
    env = os.environ | {name: str(value) for name, value in env.items()}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_the_example_is_built_checked_and_listed(tmp_path):
    cache = {"MEGATRON_KERNEL_CACHE": tmp_path}
    output = python("softcap.py", cwd=EXAMPLE, **cache)
    assert "softcap  native    built in" in output and "0.9996,  30.0000" in output
    status = ["-m", "megatron", "kernels", "status", "--device", "cpu", "--import", "softcap.py"]
    rows = [line.split(None, 1) for line in python(*status, cwd=EXAMPLE, **cache).splitlines()]
    assert dict(rows)["softcap"].startswith("cached, self-check passed")
    assert dict(rows)["dataset_index"] == "not built yet"


@pytest.mark.skipif(importlib.util.find_spec("setuptools") is None, reason="no setuptools")
def test_wheels_carry_the_sources_and_on_request_the_kernels(tmp_path):
    checkout, dist = tmp_path / "checkout", tmp_path / "dist"
    for folder in ("megatron", "csrc"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, checkout)
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/*/*")}

    def build(what, folder, **env):
        code = f"from setuptools import build_meta; build_meta.build_{what}({str(dist)!r})"
        python("-c", code, cwd=folder, **env)

    build("sdist", checkout)
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        assert sources <= {name.partition("/")[2] for name in archive.getnames()}

    # Every kernel for three instruction sets takes minutes, so this copy keeps one small kernel.
    with (checkout / "megatron/fused_kernels/ops/__init__.py").open("a") as file:
        file.write(
            "import megatron.data.index_ops, megatron.fused_kernels.softcap\n"
            "from megatron.fused_kernels.registry import _kernels\n"
            "for name in set(_kernels) - {'softcap'}: del _kernels[name]\n"
        )
    shutil.copy(EXAMPLE / "softcap.cpp", checkout / "csrc")
    op = (EXAMPLE / "softcap.py").read_text()
    op = op.replace('Path(__file__).with_name("softcap.cpp")', 'CSRC / "softcap.cpp"')
    header = "from megatron.fused_kernels.registry import CSRC\n"
    (checkout / "megatron/fused_kernels/softcap.py").write_text(header + op)

    build("wheel", checkout, MEGATRON_PREBUILD_KERNELS=1, TORCH_CUDA_ARCH_LIST="")
    (wheel,) = dist.glob("*.whl")
    assert not wheel.name.endswith("-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = (
        "from megatron.fused_kernels import load_kernels, registry; print(registry.CSRC)\n"
        "from megatron.config.kernels import KernelConfig; from megatron.runtime.job import Job\n"
        "load_kernels(KernelConfig(fused_kernels='require'), Job())"
    )
    env = {"CXX": "absent", "MEGATRON_KERNEL_CACHE": tmp_path / "cache"}
    output = python("-c", code, cwd=tmp_path / "site", **env)
    assert "softcap  native    prebuilt" in output and "site/megatron/fused_kernels/csrc" in output

    build("wheel", checkout)
    names = zipfile.ZipFile(next(dist.glob("*-any.whl"))).namelist()
    assert {f"megatron/fused_kernels/{source}" for source in sources} <= set(names)
    assert not [name for name in names if "prebuilt" in name]
