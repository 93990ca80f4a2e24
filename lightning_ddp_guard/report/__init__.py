"""The report and its three forms: terminal, JSON and HTML."""
