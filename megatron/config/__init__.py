"""Flags, parsed once into frozen dataclasses."""
