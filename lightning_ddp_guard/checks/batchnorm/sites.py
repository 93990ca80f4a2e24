"""Which calls of a layer every rank makes. A collective in any other, such as a preview on rank 0, would hang."""

from collections import Counter

from lightning_ddp_guard.taps import stack
from lightning_ddp_guard.taps.fingerprint import combine

CALLS_TO_BE_TRUSTED = 8
LONE_CALLS = 3  # after which a site is left alone for good


def site_of(layer: str) -> str:
    """The same on all ranks for the same layer, reached through the same lines of the user's."""
    return combine([layer, *stack.users_path(stack.outward())])


class Sites:
    """This rank's experience. Only `trusted` is known to be the same on all ranks."""

    def __init__(self) -> None:
        self.trusted: set[str] = set()
        self._together: Counter[str] = Counter()
        self._alone: Counter[str] = Counter()
        self._unsteady: set[str] = set()

    def is_given_up(self, site: str) -> bool:
        return self._alone[site] >= LONE_CALLS

    def note(self, site: str, together: bool) -> None:
        (self._together if together else self._alone)[site] += 1
        if not together and self._together[site]:  # before that, a rank may just have been warming up
            self._unsteady.add(site)

    def steady(self) -> list[str]:
        often = (site for site, calls in self._together.items() if calls >= CALLS_TO_BE_TRUSTED)
        return [site for site in often if site not in self._unsteady and site not in self.trusted]
