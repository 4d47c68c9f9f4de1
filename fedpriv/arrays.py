"""Names for the array types that pass between the parts."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Doubles: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Octets: TypeAlias = NDArray[np.uint8]
# Unsigned integers, whose sums wrap around.
Words: TypeAlias = NDArray[np.unsignedinteger[Any]]

LARGEST_FLOAT = float(np.finfo(np.float32).max)

# Whatever a part remembers between rounds. Named arrays go into a checkpoint as they are.
State: TypeAlias = dict[str, NDArray[Any]]
