#!/usr/bin/env bash
# Lint, types, import layers and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environment.sh
use_environment dev

ruff check .
ruff format --check .
mypy
lint-imports
pytest --numprocesses "${TEST_WORKERS:-2}" --dist loadfile --durations 10 "$@"
