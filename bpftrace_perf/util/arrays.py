"""Type aliases for numpy arrays."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    UInt64Array = NDArray[np.uint64]
    Indices = NDArray[np.intp]
    BoolMask = NDArray[np.bool_]
    Column = NDArray[Any]
else:  # `stat` imports these names, and starts without numpy
    UInt64Array = Indices = BoolMask = Column = Any
