"""pipeactor beside its peers. `scripts/bench` runs this package; it needs Linux."""
