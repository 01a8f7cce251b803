"""Decisions, as pure functions of descriptions of the hardware and the model."""
