"""Notifications of verdicts and guardrails. They follow the policy table, and are in neither log."""
