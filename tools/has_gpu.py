"""For the Makefile: print whether PyTorch has a GPU, or fail with why it cannot use the one that is there."""

import sys

import torch

from rlkit.cluster.hardware import cuda_problem

if __name__ == "__main__":
    if problem := cuda_problem():
        sys.exit(f"{problem} To set up for the CPU instead, run make with CUDA_VISIBLE_DEVICES= set to nothing.")
    print("yes" if torch.cuda.is_available() else "no")
