"""Speed, measured side by side in one run. See docs/benchmarks.md."""
