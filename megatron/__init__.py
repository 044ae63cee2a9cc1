"""Keel: Megatron-style GPT pretraining on plain PyTorch."""

import importlib
import sys
from typing import Any

__version__ = "0.1.0"


class _UpstreamModules:
    """Asked last, so only for modules that have no file: those that Megatron-LM's forks import."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> Any:
        if not name.startswith("megatron."):
            return None
        return importlib.import_module("megatron.core.paths").spec_of(name)


sys.meta_path.append(_UpstreamModules)


def __getattr__(name: str) -> Any:
    return importlib.import_module("megatron.core.paths").attribute(__name__, name)
