"""Token files, samples, blends and loaders."""
