"""Client sampling for algorithms with rounds."""

from des.server.server import Server


def sample_round_workers(server: Server) -> list[int] | None:
    """Draw `server.concurrency` of the workers that are up, or return None if it is no limit."""
    if server.concurrency and server.concurrency < server.n:
        return server.up.sample(server.rng, server.concurrency)
    return None
