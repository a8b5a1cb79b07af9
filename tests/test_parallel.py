"""The thread pool for serial work."""

import pytest

from fastrater.parallel import map_threads


def test_nested_map_threads_preserves_order():
    results = map_threads(lambda row: map_threads(lambda column: (row, column), range(20)), range(50))
    assert results == [[(row, column) for column in range(20)] for row in range(50)]


def test_map_threads_raises_earliest_failure():
    def fail_from_task_7(task):
        if task >= 7:
            raise IndexError(task, sum(range(500_000 if task == 7 else 0)))

    with pytest.raises(IndexError) as error_info:
        map_threads(fail_from_task_7, range(100))
    assert error_info.value.args[0] == 7
