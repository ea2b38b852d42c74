"""One timeline with its step sizes, which connects the cluster, the server and the engine."""
