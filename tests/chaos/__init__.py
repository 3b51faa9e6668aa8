"""Processes contend while faults are injected, and a checker reads what they did."""
