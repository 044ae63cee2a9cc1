"""The mesh of ranks, and one module per parallel axis."""
