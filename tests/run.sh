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
# Many tests start interpreters, which need not each compile the package again.
python -m compileall -q megatron

if python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    pytest -m gpu "$@" || [ $? = 5 ]  # 5: the arguments select no GPU test
fi
# The other tests are written for the CPU, on any machine.
CUDA_VISIBLE_DEVICES="" pytest --numprocesses "${TEST_WORKERS:-2}" --dist loadfile --durations 10 "$@"
