"""Simulated shoppers, and a worker of their own to show them to."""
