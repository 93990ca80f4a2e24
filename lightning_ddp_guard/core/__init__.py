"""What all other layers speak in: jobs, events, records, rules and findings. Nothing here imports torch to run."""
