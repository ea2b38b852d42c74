"""The job log, and the time, traffic and cost of each worker."""
