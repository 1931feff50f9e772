"""The interval of a share, where there are too few cases to resample."""

import math

Z = 1.959964  # This many standard deviations hold 95% of a normal distribution.


def wilson(share: float, count: float) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a `share` that was found among `count` independent cases."""
    middle = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return 0.0 if share == 0 else middle - reach, 1.0 if share == 1 else middle + reach
