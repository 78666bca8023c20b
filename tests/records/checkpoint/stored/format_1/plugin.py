"""The components of the stored run."""

import random

import rlkit


@rlkit.reward("tally")
class Tally:
    calls = 0

    def __call__(self, trace):
        self.calls += 1
        return self.calls % 3 + random.random() + trace.response.count("1")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
