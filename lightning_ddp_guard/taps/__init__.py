"""Every hook and patch on torch, torch's private names, and ways to read a job without changing it."""
