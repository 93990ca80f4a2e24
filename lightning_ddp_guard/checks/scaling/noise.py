"""The gain of N ranks over one, from squared gradient norms.

With the true gradient G and per-sample noise S, a batch of b has E|g|² = |G|² + S/b. So the ratio of a rank's
squared norm to that of the average over N ranks is (1 + x) / (1 + x/N), where x = S / (b |G|²).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

MIN_SAMPLES = 6


@dataclass(frozen=True)
class Estimate:
    gain: float
    gain_low: float
    gain_high: float
    samples: int

    def noise_in_batches(self, world: int) -> tuple[float, ...]:
        """x, with its interval: the noise scale in units of one rank's batch."""
        gains = (self.gain_low, self.gain, self.gain_high)
        return tuple((gain - 1) / (1 - gain / world) if gain < world else math.inf for gain in gains)


def estimate(norms: Sequence[tuple[float, float]], world: int) -> Estimate | None:
    """`norms` holds, for each step, the ranks' mean squared norm and the squared norm of their average."""
    count = len(norms)
    local, averaged = sum(a for a, _ in norms), sum(b for _, b in norms)
    if count < MIN_SAMPLES or any(averaged <= b for _, b in norms):
        return None
    # A ratio of means, since a mean of ratios is biased; its error is the jackknife's, on the log scale.
    left_out = [math.log((local - a) / (averaged - b)) for a, b in norms]
    centre = sum(left_out) / count
    error = math.sqrt((count - 1) / count * sum((value - centre) ** 2 for value in left_out))
    margin = math.exp((1.96 + 3 / (count - 1)) * error)  # within 2% of Student's t from 6 samples on
    gain = local / averaged
    low, middle, high = (min(max(value, 1.0), float(world)) for value in (gain / margin, gain, gain * margin))
    return Estimate(middle, low, high, count)
