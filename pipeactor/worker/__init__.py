"""The actor that every rank runs. It interprets the plan."""
