"""`ddp-guard run`: watches a job with no change to its script."""
