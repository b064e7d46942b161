"""The arrays that the monitor works with, most of which have a value for each layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
# One step's values by name. The collectors fill columns, and the rules read them and add more.
Columns = dict[str, NDArray[Any]]
# The same for what is not a layer, by its kind of alert: the names, and their columns.
Subjects = dict[str, tuple[tuple[str, ...], Columns]]

# A step's time goes to the number of numpy calls, and this takes a third as long as ``any()``.
has_any = np.count_nonzero
