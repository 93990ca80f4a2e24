"""From records to findings. Nothing here starts a process."""
