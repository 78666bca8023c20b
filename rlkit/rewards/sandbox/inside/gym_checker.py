"""Holds one of reasoning-gym's data sets, and scores each answer in a process of its own, since some are evaluated."""

import os
import pickle
from collections.abc import Callable


def main(channel: int, receive: Callable[[], bytes]) -> None:
    import reasoning_gym

    name, options = pickle.loads(receive())
    data_set = reasoning_gym.create_dataset(name, **options)
    os.write(channel, b"loaded\n")
    while True:
        answer, entry = pickle.loads(receive())
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                os.close(channel)
                os.write(writing, repr(float(data_set.score_answer(answer, entry))).encode())
            finally:
                os._exit(0)
        os.close(writing)
        os.waitpid(child, 0)
        os.write(channel, b" ".join(os.read(reading, 100).split()) + b"\n")
        os.close(reading)
