"""`megatron merge`, under the file name that Megatron-LM's scripts call."""

import sys
from pathlib import Path

# This checkout's package, even where Megatron-LM or another Keel is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli.main import main

if __name__ == "__main__":
    main(["merge", *sys.argv[1:]])
