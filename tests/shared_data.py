"""Reference data that lives outside the repository. Tests that need it skip without it."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
COMPAT = ROOT.parent / "shared" / "compat"
GOLDEN = COMPAT / "golden"

needs_golden = pytest.mark.skipif(not GOLDEN.is_dir(), reason="../shared/compat is absent")
