"""Looking inside a pipeline: timelines and statistics."""
