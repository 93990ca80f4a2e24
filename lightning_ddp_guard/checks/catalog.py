"""Every family's rules, without torch. Importing this fills `RULES`."""

from importlib import import_module

FAMILY_PACKAGES = {
    "SamplerGuard": "sampling",
    "MetricSyncGuard": "metrics",
    "SyncBatchNormGuard": "batchnorm",
    "QueueGuard": "queues",
    "LRScalingGuard": "scaling",
    "LossGuard": "loss",
    "DivergenceGuard": "divergence",
    "HangGuard": "hangs",
}

for _package in FAMILY_PACKAGES.values():
    import_module(f"{__package__}.{_package}.rules")
