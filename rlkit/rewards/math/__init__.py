"""The parts of the maths verifier, whose rule is in docs/verifier.md.

An answer goes through `spelling` (one way to write each thing), `reading` (its values, and the words beside each) and
`equality` (the comparison with the gold).
"""
