"""Columns that are computed on first use, on the host or on a device.

A LazyColumn's function is written once, with operations that NumPy and torch share. Whatever needs
to read values, such as validation, happens on the host before the LazyColumn is created.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from graphrecord.model.arrays import is_tensor
from graphrecord.model.columns import Allocate


class ArrayContext(Protocol):
    """Creates arrays where a LazyColumn is being computed. Arguments are host arrays."""

    allocate: Allocate
    thread_count: int

    def upload(self, value: Any) -> Any: ...

    def repeat(self, values: Any, counts: Any) -> Any: ...


class HostContext:
    def __init__(self, allocate: Allocate = np.empty, thread_count: int = 1) -> None:
        self.allocate, self.thread_count = allocate, thread_count

    def upload(self, value: Any) -> Any:
        return value

    def repeat(self, values: Any, counts: Any) -> Any:
        return values.repeat(counts)


class LazyColumn:
    """The result of `function(context, *arguments)`.

    Arrays and LazyColumns among `arguments`, also within tuples, reach `function` as arrays of the
    context's device. They must not be modified in the meantime.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments


class ColumnMapper:
    """Converts columns and the arguments of LazyColumns. Each is converted only once."""

    def __init__(
        self, convert_array: Callable[[Any], Any], convert_lazy: Callable[..., Any]
    ) -> None:
        """`convert_lazy` gets a LazyColumn's function and its converted arguments."""
        self._convert_array, self._convert_lazy = convert_array, convert_lazy
        self._results: dict[int, tuple[Any, Any]] = {}  # By id; each entry keeps its key alive.

    def set_result(self, column: Any, result: Any) -> None:
        self._results[id(column)] = column, result

    def map_values(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.map_value(value) for name, value in values.items()}

    def map_value(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.map_value, value))
        if not isinstance(value, np.ndarray | LazyColumn):
            return value
        if id(value) not in self._results:
            if isinstance(value, LazyColumn):
                result = self._convert_lazy(value.function, *self.map_value(value.arguments))
            else:
                result = self._convert_array(value)
            self.set_result(value, result)
        return self._results[id(value)][1]


def create_evaluator(context: ArrayContext) -> ColumnMapper:
    """Return a mapper that uploads or computes columns on the device of `context`."""
    return ColumnMapper(context.upload, lambda function, *arguments: function(context, *arguments))


def put_rows(array: Any, indices: Any, rows: Any) -> None:
    """Do `array[indices] = rows` for a contiguous 2-D `array`, and `rows` of the same dtype."""
    if not is_tensor(array):  # Copying each row as one void item is several times faster.
        item = f"V{array.shape[1] * array.itemsize}"
        array, rows = array.view(item)[:, 0], np.ascontiguousarray(rows).view(item)[:, 0]
    array[indices] = rows
