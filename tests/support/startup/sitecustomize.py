"""Every Python that the tests start runs this first."""

import gc

import fork_server

gc.set_threshold(100_000, 20, 20)  # needless collections take a sixth of the time to import vLLM
fork_server.hand_over()
