"""Multi-process jobs: how the ranks connect, agree on decisions and exit together."""
