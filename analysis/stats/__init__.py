"""Statistics over the seeds of a `StudyView`, as numeric tables."""
