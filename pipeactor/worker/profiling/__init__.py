"""A worker's account of what it does and did."""
