"""Native kernels, their twins, and the loader that chooses between them."""
