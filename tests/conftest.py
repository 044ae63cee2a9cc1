import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.shared_data import ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# One cache for the whole suite, apart from the user's own.
os.environ.setdefault("MEGATRON_KERNEL_CACHE", str(ROOT / ".pytest_cache" / "kernels"))
# Test workers and their ranks already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# torch looks up a name for every connection to a store, which is slow where no resolver answers.
os.environ.setdefault("RES_OPTIONS", "timeout:1 attempts:1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))
