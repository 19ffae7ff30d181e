"""The ways to write a variable."""

from numpy.typing import ArrayLike

from meshloom._state.backing import Backing


class Writes:
    _backing: Backing

    def assign(self, value: ArrayLike) -> None:
        """Replace the value.

        Args:
            value: An array of the variable's shape, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.assign([1, 2])
            assert v.value.tolist() == [1, 2]
            ```
        """
        self._backing.assign("assign", value)

    def assign_add(self, value: ArrayLike) -> None:
        """Add to the value.

        Args:
            value: An array of the variable's shape, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.assign_add([1, 2])
            assert v.value.tolist() == [3, 6]
            ```
        """
        self._backing.assign("assign_add", value)

    def assign_sub(self, value: ArrayLike) -> None:
        """Subtract from the value.

        Args:
            value: An array of the variable's shape, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.assign_sub([1, 2])
            assert v.value.tolist() == [1, 2]
            ```
        """
        self._backing.assign("assign_sub", value)

    def scatter_add(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Add to some rows, once for each time that an index appears.

        Args:
            indices: The rows.
            values: A row for each index, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.scatter_add([1, 1], [1, 2])
            assert v.value.tolist() == [2, 7]
            ```
        """
        self._backing.scatter("scatter_add", indices, values)

    def scatter_sub(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Subtract from some rows, once for each time that an index appears.

        Args:
            indices: The rows.
            values: A row for each index, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.scatter_sub([1, 1], [1, 2])
            assert v.value.tolist() == [2, 1]
            ```
        """
        self._backing.scatter("scatter_sub", indices, values)

    def scatter_mul(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Multiply some rows, once for each time that an index appears.

        Args:
            indices: The rows.
            values: A row for each index, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.scatter_mul([1, 1], [1, 2])
            assert v.value.tolist() == [2, 8]
            ```
        """
        self._backing.scatter("scatter_mul", indices, values)

    def scatter_div(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Divide some rows, once for each time that an index appears. Integers are divided toward zero.

        Args:
            indices: The rows.
            values: A row for each index, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.scatter_div([1, 1], [1, 2])
            assert v.value.tolist() == [2, 2]
            ```
        """
        self._backing.scatter("scatter_div", indices, values)

    def scatter_min(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Lower the elements of some rows to at most the given values.

        Args:
            indices: The rows.
            values: A row for each index, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.scatter_min([1, 1], [1, 2])
            assert v.value.tolist() == [2, 1]
            ```
        """
        self._backing.scatter("scatter_min", indices, values)

    def scatter_max(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Raise the elements of some rows to at least the given values.

        Args:
            indices: The rows.
            values: A row for each index, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.scatter_max([0, 0], [3, 1])
            assert v.value.tolist() == [3, 4]
            ```
        """
        self._backing.scatter("scatter_max", indices, values)

    def scatter_update(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Replace some rows. Where an index repeats, its last value wins.

        Args:
            indices: The rows.
            values: A row for each index, or a scalar.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            v.scatter_update([1, 1], [1, 2])
            assert v.value.tolist() == [2, 2]
            ```
        """
        self._backing.scatter("scatter_update", indices, values)
