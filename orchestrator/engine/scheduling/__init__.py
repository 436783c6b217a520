"""Who runs in the next step, and in which blocks. Rank 0 alone keeps these books."""
