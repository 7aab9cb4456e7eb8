"""The work: data, tools and scoring."""
