# Sourced from the repository's root: makes .venv if need be, and activates it.
#   use_environment EXTRAS      for example "dev", or "" for the package alone
# PYTHON chooses the interpreter. If it already has a suitable torch, that one is reused.

use_environment() {
    local extras=$1 wanted stamp=".venv/keel-installed-${1:-core}"
    wanted=$(pwd && cat pyproject.toml constraints.txt | cksum)

    [ -x .venv/bin/pip ] || _make_environment "${PYTHON:-python3}"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing packages into .venv"
        if [ -n "$(_suitable_torch .venv/bin/python)" ]; then
            grep -v '^torch==' constraints.txt > .venv/constraints.txt
        else
            cp constraints.txt .venv/constraints.txt
        fi
        .venv/bin/python -m pip install --quiet --constraint .venv/constraints.txt \
            --editable ".${extras:+[$extras]}"
        _add_borrowed_commands
        echo "$wanted" > "$stamp"
    fi
    export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
}

_make_environment() {
    local python=$1 installed_torch packages
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
        echo "Keel needs Python 3.10 or newer. Name one with PYTHON=..." >&2
        return 2
    }
    installed_torch=$(_suitable_torch "$python")
    "$python" -m venv .venv
    if [ -n "$installed_torch" ]; then
        echo "Reusing the torch in $installed_torch"
        packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        # This checkout comes first, since that folder may hold megatron-core's `megatron`.
        printf '%s\n' "$PWD" "$installed_torch" > "$packages/installed-torch.pth"
    fi
}

# Prints the folder that holds an interpreter's torch, if Keel supports its version.
_suitable_torch() {
    "$1" - <<'END'
from importlib import metadata

for torch in list(metadata.distributions(name="torch"))[:1]:
    if torch.version.split(".")[:2] in (["2", str(minor)] for minor in range(11, 15)):
        print(torch.locate_file(""))
END
}

# pip makes no commands for the packages that it finds beside a reused torch. Their own commands,
# such as torchrun, may not be on PATH, and would start the other environment's Python.
_add_borrowed_commands() {
    .venv/bin/python - <<'END'
import os
import sys
from importlib import metadata
from pathlib import Path

# Both a shell script and Python, since a #! line cannot hold a path with spaces.
LAUNCHER = """#!/bin/sh
'''exec' "$(dirname "$0")/python" "$0" "$@" # '''
import sys
import {entry.module} as module
if __name__ == "__main__":
    sys.exit(module.{entry.attr}())
"""
commands = Path(sys.prefix, "bin")
for package in metadata.distributions():
    for entry in package.entry_points.select(group="console_scripts"):
        if not os.path.lexists(script := commands / entry.name):
            script.write_text(LAUNCHER.format(entry=entry))
            script.chmod(0o755)
    for line in (package.read_text("RECORD") or "").splitlines():  # programs, such as ninja
        if line.startswith("../") and (file := Path(line.split(",")[0])).parent.name == "bin":
            if not os.path.lexists(link := commands / file.name):
                link.symlink_to(Path(package.locate_file(file)).resolve())
END
}
