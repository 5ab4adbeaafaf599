"""NumPy type aliases shared by all layers."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]  # molecule or atom indices
BoolArray = NDArray[np.bool_]
