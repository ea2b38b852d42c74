"""A study: planning the runs of a scenario, and executing the missing ones in parallel."""
