"""The parts of the page that `python -m rlkit.report` writes."""
