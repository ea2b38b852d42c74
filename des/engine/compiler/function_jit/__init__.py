"""Compilation of the functions on the tape that `des.jit` marks, such as clipping and compression.

A call that cannot be compiled is made eagerly, once for each run.
"""
