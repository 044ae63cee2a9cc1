# Sourced from the repository's root: makes .venv if need be, and activates it.
#   use_environment EXTRAS      for example "dev", or "" for the package alone
# PYTHON chooses the interpreter. If it already has a suitable torch, that one is reused.

use_environment() {
    local extras=$1 python=${PYTHON:-python3} wanted installed_torch
    local stamp=".venv/keel-installed-${extras:-core}"
    wanted=$(pwd && cat pyproject.toml constraints.txt | cksum)

    if [ ! -x .venv/bin/pip ]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
            echo "Keel needs Python 3.10 or newer. Name one with PYTHON=..." >&2
            return 2
        }
        "$python" -m venv .venv
        installed_torch=$(_suitable_torch "$python")
        if [ -n "$installed_torch" ]; then
            echo "Reusing the torch in $installed_torch"
            echo "$installed_torch" > "$(.venv/bin/python -c \
                'import sysconfig; print(sysconfig.get_path("purelib"))')/installed-torch.pth"
        fi
    fi
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing packages into .venv"
        if [ -n "$(_suitable_torch .venv/bin/python)" ]; then
            grep -v '^torch==' constraints.txt > .venv/constraints.txt
        else
            cp constraints.txt .venv/constraints.txt
        fi
        .venv/bin/python -m pip install --quiet --constraint .venv/constraints.txt \
            --editable ".${extras:+[$extras]}"
        echo "$wanted" > "$stamp"
    fi
    export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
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
