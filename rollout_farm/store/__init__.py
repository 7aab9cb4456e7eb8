"""A run on disk or in an object store: schemas, commits and the reader."""
