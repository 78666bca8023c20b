"""Every Python that the tests start runs this first. Needless collections take a sixth of the time to import vLLM."""

import gc

gc.set_threshold(100_000, 20, 20)
