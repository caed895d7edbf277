"""One program per contender. Each hands a function from settings to a result to `measure.main`."""
