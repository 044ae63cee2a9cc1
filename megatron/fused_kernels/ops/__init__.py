"""One file per op: its kernel binding, its twin and its self-check."""
