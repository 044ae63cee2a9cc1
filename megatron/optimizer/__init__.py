"""Gradient buffers, update rules and schedules."""
