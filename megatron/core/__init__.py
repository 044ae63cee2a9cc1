"""The facade for scripts written for Megatron-LM. `paths` says which name is where.

Nothing else in Keel uses this package or reads its state.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    return importlib.import_module("megatron.core.paths").attribute(__name__, name)
