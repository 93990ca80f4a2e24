"""`make bench`. The figures that it prints are the ones in docs/performance.md."""
