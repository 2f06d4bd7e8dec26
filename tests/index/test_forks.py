"""A child that is forked while another thread changes an index."""

import multiprocessing
import threading

import numpy as np
import pytest

import warpbook as wb


class SlowRows:
    """Rows whose reading keeps an `add` waiting, with its index's lock held."""

    def __init__(self):
        self.reached, self.go_on = threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.reached.set()
        self.go_on.wait()
        return np.eye(2, dtype=np.float32)


def succeeds_in_a_child(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(20)
    process.kill()
    return process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_change_an_index_that_another_thread_was_changing():
    index, rows = wb.FlatIndex(2, device="cpu"), SlowRows()
    (adder := threading.Thread(target=index.add, args=(rows,))).start()
    assert rows.reached.wait(20)
    try:
        assert succeeds_in_a_child(lambda: index.add([[1, 2]]))
    finally:
        rows.go_on.set()
        adder.join()
    assert len(index) == 2
