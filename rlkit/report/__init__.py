"""One HTML file about some runs: `python -m rlkit.report DIR...`."""
