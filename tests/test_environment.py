"""tools/environment.sh, against a stand-in for an environment that already has torch."""

import subprocess
import sys
import sysconfig
import venv

from tests.shared_data import ROOT

TORCH = "site/torch-2.12.0.dist-info"
FILES = {
    f"{TORCH}/METADATA": "Metadata-Version: 2.1\nName: torch\nVersion: 2.12.0\n",
    f"{TORCH}/entry_points.txt": "[console_scripts]\ntorchrun = launcher:main\n",
    f"{TORCH}/RECORD": "../bin/program,,\n",
    "bin/program": "#!/bin/sh\necho a program\n",
    "site/megatron/__init__.py": "origin = 'megatron-core'\n",
    "site/launcher.py": (
        "import sys, megatron\n"
        "def main():\n    print(sys.prefix, megatron.origin, *sys.argv[1:], sep='\\n')\n"
    ),
    "a checkout/megatron/__init__.py": "origin = 'the checkout'\n",
}


def test_a_reused_torch_brings_its_commands_but_not_its_megatron(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    venv.create(tmp_path / "other", symlinks=True)
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": str(tmp_path / "other")})
    with open(f"{packages}/site.pth", "w") as file:
        file.write(f"{tmp_path / 'site'}\n")
    # Installing pip would take most of this test's time.
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ "$2" = venv ] && exec {sys.executable} "$@" --without-pip\n'
        f'exec {tmp_path}/other/bin/python "$@"\n'
    )
    python.chmod(0o755)
    script = 'set -eu; source "$0"; _make_environment "$1" >&2; _add_borrowed_commands; '
    script += ".venv/bin/torchrun 'one argument'; .venv/bin/program"
    printed = subprocess.check_output(
        ["bash", "-c", script, ROOT / "tools/environment.sh", python],
        cwd=tmp_path / "a checkout",
        text=True,
        timeout=300,
    )
    expected = [str(tmp_path / "a checkout/.venv"), "the checkout", "one argument", "a program"]
    assert printed.splitlines() == expected
