import numpy as np

BOUNDARY_VALUES = [0, 1, 1 << 32, (1 << 53) + 1, 1 << 63, 0xFFFFFFFF81000001, (1 << 64) - 1]


def make_uint64_array(values):
    return np.array(list(values), np.uint64)
