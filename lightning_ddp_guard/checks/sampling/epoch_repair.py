"""Tells the epoch to whatever decides a loader's order, where nothing else does."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.checks.sampling.rules import RepeatedEpochOrder
from lightning_ddp_guard.core.events import EpochStarts, TrainingStarts
from lightning_ddp_guard.core.job import Controls
from lightning_ddp_guard.core.text import first_few
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.taps import loaders
from lightning_ddp_guard.taps.patches import private


def has_drawn_early(loader: object) -> bool:
    """Whether an iterator that was made before any epoch was set has fixed this loader's order."""
    if not loaders.is_indexed(loader):
        return True
    return (
        bool(loader.num_workers) or loader.batch_sampler is None or loader.batch_sampler is loaders.sampler_of(loader)
    )


def restart(live: Sequence[object], controls: Controls) -> None:
    if not any(hasattr(loader, "load_state_dict") for loader in live):  # those resume by themselves
        for loader in live:
            loaders.stop_workers(loader)
        controls.restart_training_iterator()


@dataclass
class _Link:
    link: object
    left_at: int | None = 0  # its epoch at the last start
    told_by_others: tuple[object, ...] | None = None  # the arguments of their latest call
    told_before: tuple[object, ...] | None = None


class EpochRepair(Repair):
    rules = (RepeatedEpochOrder,)

    def apply(self) -> None:
        self._links: dict[int, _Link] = {}
        self._tapped: set[type] = set()
        self._telling = False
        if not (self.job.trainer and self.job.trainer.overfits):
            self.listen(TrainingStarts, self._training_starts)
            self.listen(EpochStarts, self._epoch_starts)

    def _training_starts(self, _: TrainingStarts) -> None:
        for loader in self.job.training_loaders():
            self._deciding(loader)

    def _deciding(self, loader: object) -> list[_Link]:
        """A map-style dataset's `set_epoch` may mean anything, such as the stage of a curriculum."""
        samplers = set(map(id, chain.links(loader, datasets=not loaders.is_sampled(loader))))
        links = [k for k in chain.links(loader) if chain.takes_epoch(k) and (id(k) in samplers or chain.permutes(k))]
        for kind in set(map(type, links)) - self._tapped:
            self._tapped.add(kind)
            defined = next((vars(cls)["set_epoch"] for cls in kind.__mro__ if "set_epoch" in vars(cls)), None)
            if isinstance(defined, FunctionType):
                self.taps.before(kind, "set_epoch", self._note_call)
        return [self._links.setdefault(id(link), _Link(link)) for link in links]

    def _note_call(self, link: object, /, *args: object, **kwargs: object) -> None:
        if not self._telling:
            numbers = tuple(value for value in (*args, *kwargs.values()) if isinstance(value, int))
            self._links.setdefault(id(link), _Link(link)).told_by_others = numbers

    def _epoch_starts(self, _: EpochStarts) -> None:
        live, seen, again = self.job.training_loaders(), [], False
        for position, loader in enumerate(live):
            if self.settings.repairs(RepeatedEpochOrder, name := f"train loader {position}"):
                seen += (links := self._deciding(loader))
                again |= bool(self.job.epoch) and self._bring_up_to_date(name, loader, links)
        self._links = {id(known.link): known for known in seen}
        for known in seen:
            known.left_at, known.told_before = chain.epoch_of(known.link), known.told_by_others
        if again:
            restart(live, self.controls)

    def _bring_up_to_date(self, name: str, loader: object, links: list[_Link]) -> bool:
        """Returns whether the iterator has to be made again."""
        first = self.progress.count == 0
        told = [known.link for known in links if self._advance(known)]
        if (stale := _stale_in_workers(loader, [known.link for known in links])) and not first:
            loaders.stop_workers(loader)
        shuffler = chain.shuffler(loader) if first else None
        late = [shuffler] if chain.takes_epoch(shuffler) and has_drawn_early(loader) else []
        if changed := [link for link in told if chain.shuffles(link)] or stale or late:
            names = first_few(list(dict.fromkeys(type(link).__name__ for link in changed)))
            message = f"Each epoch now reaches {names} before its order is drawn, in workers and after a resume too."
            fix = self.settings.words.set_epoch.format(names)
            self.announce(RepeatedEpochOrder.repair(name, message, fix=fix))
        return first and bool(late or told)

    def _advance(self, known: _Link) -> bool:
        """True where this changed the link."""
        link, held = known.link, chain.epoch_of(known.link)
        if known.told_by_others is not None:
            if known.told_by_others == known.told_before and chain.shuffles(link):
                self.decline(RepeatedEpochOrder, f"the job itself calls set_epoch on its {type(link).__name__}")
            return False
        if held is not None and (held == self.job.epoch or held != known.left_at):
            return False
        state, self._telling = _plain_state(link), True
        try:
            private(link, "set_epoch")(self.job.epoch)
        finally:
            self._telling = False
        return _plain_state(link) != state or held != chain.epoch_of(link)


def _stale_in_workers(loader: object, links: Sequence[object]) -> list[object]:
    if not getattr(loader, "persistent_workers", False):
        return []
    samplers = set(map(id, chain.links(loader, datasets=False))) if loaders.is_indexed(loader) else set()
    return [link for link in links if id(link) not in samplers and not chain.shares_epoch(link)]


def _plain_state(link: object) -> list[object]:
    return [v if isinstance(v, int | float | str) else id(v) for v in chain.attributes_of(link).values()]
