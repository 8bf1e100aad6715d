import threading

import torch

from distgan.training.outputs.saving import BackgroundSaver


def test_no_thread_outlives_its_save():
    """Its OpenMP team would slow the rest of a run on the CPU."""
    tensors, writers = {"weight": torch.ones(4)}, []
    saver = BackgroundSaver(tensors)
    saver.save(tensors, lambda _: writers.append(threading.current_thread()))
    saver.wait()
    writers[0].join(60)
    assert not writers[0].is_alive()
