"""The discrete-event model of the cluster: workers, links and failures in simulated time.

It determines when jobs arrive, and never reads a vector.
"""
