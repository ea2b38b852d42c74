"""Text for end users: the sentences of the answer, and tables with formatted cells."""
