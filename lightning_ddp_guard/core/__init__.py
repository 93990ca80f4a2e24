"""Findings, rules, options and evidence by rank. Plain Python: no torch, no Lightning."""
