"""The ops in plain PyTorch: the CPU path. Arguments arrive checked, in the order of the op's schema."""
