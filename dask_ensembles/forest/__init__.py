"""Train independent trees, with one task per bootstrap."""
