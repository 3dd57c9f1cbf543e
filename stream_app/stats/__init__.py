"""Estimators, confidence sequences and allocation policies. No I/O, no clock and no random state."""
