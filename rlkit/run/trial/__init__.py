"""Trying rewards on given replies, with no policy: `rlkit.score` and the audit."""
