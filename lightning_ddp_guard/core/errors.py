"""Conditions that end a check, and never the job."""


class Unavailable(Exception):
    """This job, or this version of Lightning or torch, lacks what a check needs. It is skipped with this reason."""
