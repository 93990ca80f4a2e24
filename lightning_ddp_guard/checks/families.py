"""Every family's observers and repairs, by the name of its callback."""

from importlib import import_module

from lightning_ddp_guard.checks.catalog import FAMILY_PACKAGES
from lightning_ddp_guard.engine.plan import Family

FAMILIES: dict[str, Family] = {
    name: import_module(f"{__package__}.{package}.family").FAMILY for name, package in FAMILY_PACKAGES.items()
}
