"""Hypothesis settings under which every run tries the same cases. CHARTCAST_FUZZ=50 tries fifty times as many."""

import os

from hypothesis import HealthCheck, Phase, seed, settings


def use_fixed_seed(example_count):
    """Tests of one strategy get the same cases, and so can share what they train."""
    multiplier = int(os.environ.get("CHARTCAST_FUZZ", "1"))
    fixed_settings = settings(
        max_examples=example_count * multiplier,
        database=None,
        derandomize=False,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(multiplier)(fixed_settings(test))
