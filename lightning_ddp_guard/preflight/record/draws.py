"""torch's random draws in a training step. The ranks record theirs, and one process gets each sample's own again."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ddp_guard.preflight.record.records import Draw, DrawSite, ProcessRecord, RunSpec
from lightning_ddp_guard.preflight.record.store import DiskStore, pack
from lightning_ddp_guard.taps import stack

MAX_VALUES = 1 << 26
_FROM_A_SHAPE = ("rand", "randn", "randint")
_DRAWING = {*_FROM_A_SHAPE, "rand_like", "randn_like", "randint_like", "randperm", "multinomial", "poisson", "binomial"}
_DRAWING |= {"bernoulli", "normal", "uniform", "exponential", "geometric", "cauchy", "log_normal", "random"}
_DRAWING |= {"standard_gamma", "sample_dirichlet"}


class Draws(TorchDispatchMode):
    """It is entered for good, since a loop may be inside modes of its own at any later time."""

    def __init__(self, run: RunSpec, record: ProcessRecord, store: DiskStore, is_on: Callable[[], bool]) -> None:
        super().__init__()
        self._run, self._record, self._store, self._is_on = run, record, store, is_on
        self._calls: Counter[DrawSite] = Counter()
        self._waiting = _by_site_and_step(run.recorded)

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = func.__name__.partition(".")[0].strip("_")
        if name not in _DRAWING or not self._is_on() or (args and isinstance(args[0], nn.Parameter)):
            return func(*args, **kwargs or {})
        site, options = DrawSite(stack.calling_line(), name, torch.is_grad_enabled()), dict(kwargs or {})
        self._calls[site] += 1
        with self._stream_of(site, options):
            drawn = func(*args, **options)
        if not isinstance(drawn, Tensor) or drawn.numel() > MAX_VALUES:
            return drawn
        bounds = repr([value for value in args if type(value) in (int, float)]) if name != "randperm" else ""
        return self._replayed(site, drawn, bounds) if self._run.recorded else self._recorded(site, drawn, bounds)

    @contextmanager
    def _stream_of(self, site: DrawSite, options: dict[str, object]) -> Iterator[None]:
        if site not in self._run.shared_draws and site not in self._run.uniform_draws:
            yield
            return
        own = torch.get_rng_state()
        options.update({"generator": None} if "generator" in options else {})
        torch.default_generator.manual_seed(xxhash.xxh32_intdigest(repr((site, self._calls[site])).encode()))
        yield
        torch.set_rng_state(own)

    def _recorded(self, site: DrawSite, drawn: Tensor, bounds: str) -> Tensor:
        if (dim := self._run.uniform_draws.get(site)) is not None and dim < drawn.dim() and drawn.numel():
            drawn.copy_(drawn.sort().values if site.operation == "randperm" else drawn.narrow(dim, 0, 1).clone())
        step = len(self._record.steps)
        self._record.draws.append(Draw(site, step, self._store.put(pack(drawn)), tuple(drawn.shape), bounds))
        return drawn

    def _replayed(self, site: DrawSite, drawn: Tensor, bounds: str) -> Tensor:
        steps = self._waiting.get(site, {})
        queues = next((by_rank for step, by_rank in sorted(steps.items()) if any(by_rank)), [])
        heads = [queue[0] for queue in queues if queue]
        if not heads or any(head.bounds != bounds for head in heads):  # such as indices into the batch
            self._record.unjoined_draws.add(site)
        elif heads[0].shape != drawn.shape:
            self._join(site, [queue.popleft() for queue in queues if queue], drawn)
        elif site in self._run.enlarged_draws and site.operation in _FROM_A_SHAPE and drawn.dim():
            return torch.cat([self._store.tensor(queue.popleft().key) for queue in queues if queue])
        else:  # one for the whole batch; or rank after rank, as a loop over samples or micro-batches draws
            drawn.copy_(self._store.tensor(next(filter(None, queues)).popleft().key))
        return drawn

    def _join(self, site: DrawSite, parts: Sequence[Draw], drawn: Tensor) -> None:
        if (dim := _batch_dimension([part.shape for part in parts], drawn.shape)) is None:
            self._record.unjoined_draws.add(site)
            return
        self._record.joined_draws[site], start = dim, 0
        for part in parts:
            values = self._store.tensor(part.key)
            block = drawn.narrow(dim, start, part.shape[dim])[tuple(map(slice, part.shape))]  # the rest is padding
            block.copy_(values + start if site.operation == "randperm" else values)
            start += part.shape[dim]

    def step_is_over(self) -> None:
        """A draw that is left over was one for a rank's whole batch, and one process can follow only one rank's."""
        for site, steps in self._waiting.items():
            for step in [step for step in steps if step <= len(self._record.steps)]:
                left = {draw.key for queue in steps.pop(step) for draw in queue}
                if left - {draw.key for draw in self._run.recorded[0].draws if draw.site == site}:
                    self._record.unjoined_draws.add(site)


def _batch_dimension(parts: Sequence[Sequence[int]], whole: Sequence[int]) -> int | None:
    if any(len(part) != len(whole) or any(map(int.__gt__, part, whole)) for part in parts):
        return None
    return next((dim for dim, size in enumerate(whole) if sum(part[dim] for part in parts) == size), None)


def _by_site_and_step(ranks: Sequence[ProcessRecord]) -> dict[DrawSite, dict[int, list[deque[Draw]]]]:
    found: dict[DrawSite, dict[int, list[deque[Draw]]]]
    found = defaultdict(lambda: defaultdict(lambda: [deque() for _ in ranks]))
    for rank, record in enumerate(ranks):
        for site in {draw.site for draw in record.draws}:
            draws = [draw for draw in record.draws if draw.site == site]
            for draw, step in zip(draws, _steps_that_use(draws, record.step_count)):
                found[site][step][rank].append(draw)
    return found


def _steps_that_use(draws: Sequence[Draw], steps: int) -> list[int]:
    """A loop that draws its batches ahead has more draws before its first step than between later ones."""
    first, *later = (sum(draw.step == step for draw in draws) for step in range(max(steps, 1)))
    draws_ahead = len(set(later)) == 1 and first > later[0] > 0
    return [index // later[0] if draws_ahead else draw.step for index, draw in enumerate(draws)]
