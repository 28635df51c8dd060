import random

import numpy as np

from bpftrace_perf.util.histogram import get_bucket_indices, get_lower_bounds, get_midpoints
from tests.columns import make_uint64_array

# A weight has at most 32 bits.
VALUES = np.unique(
    make_uint64_array(
        [
            *range(1 << 16),
            *(
                (step << shift) + offset
                for shift in range(28)
                for step in range(8, 17)
                for offset in (-1, 0, 1)
            ),
            *random.Random(0).sample(range(1 << 32), 10_000),
        ]
    )
)


def test_each_value_lies_in_its_bucket():
    buckets = get_bucket_indices(VALUES)
    assert (get_lower_bounds(buckets) <= VALUES).all()
    assert (get_lower_bounds(buckets + np.uint64(1)) > VALUES).all()


def test_middle_of_a_bucket_is_within_a_sixteenth_of_its_values():
    errors = np.abs(get_midpoints(get_bucket_indices(VALUES)).astype(np.int64) - VALUES.astype(np.int64))
    assert (errors * 16 <= VALUES).all()


def test_only_zero_has_the_bucket_that_means_not_measured():
    assert VALUES[get_bucket_indices(VALUES) == 0].tolist() == [0]
