"""`./dev bench`: measures the figures of docs/performance.md, and writes its tables and chart."""
