"""Runs planned calls: argument readers, threads, recording and the profiler, over a C library."""
