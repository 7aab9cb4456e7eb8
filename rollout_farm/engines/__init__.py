"""What answers model calls: engines, their replicas, and the route to them."""
