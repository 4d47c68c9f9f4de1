"""Rules that watch a run, and can warn, skip a round, isolate a client or end the run."""

__all__: list[str] = []
