"""Building blocks that do not depend on a study: formatting, metrics and confidence intervals."""
