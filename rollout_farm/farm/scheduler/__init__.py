"""What runs when and where, as plain objects with no Ray, sockets or clock inside."""
