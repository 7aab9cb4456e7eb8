"""What any two processes of ours need: calls between them, and an end to the child when its owner is gone."""
