"""What all kernels share: building a plan, strides, tails and tasks."""
