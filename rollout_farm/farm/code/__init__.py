"""Keeps a resumed run from mixing rewards that different versions of the user's code gave."""
