"""`make gpu-check`: the GPU tests and the GPU benchmark."""

MARK = "RESULT "  # begins each line of JSON that a part prints
