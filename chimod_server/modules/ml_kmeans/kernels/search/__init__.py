"""The CPU's kernels for the local search behind the starts `auto` and `tree`.

Threads only measure, or work on clusters of their own. Whatever adds up or moves rows does so in the order
of the members, so no result depends on the threads or on the width of the machine's vectors.
"""
