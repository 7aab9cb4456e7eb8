"""The trainer's side of a run: steps in, weights out, and the shapes that other trainers take. It needs no Ray."""
