"""The driver for Lightning's Trainer, in both namespaces, and the only home of its private names."""

import sys

# Importing Lightning registers the strategy, which imports this package's modules. None of them has begun yet.
if "pytorch_lightning" not in sys.modules:
    import lightning.pytorch  # noqa: F401
