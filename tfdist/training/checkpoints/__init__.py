"""Saving a run, and resuming it in another process or on other hardware."""
