"""Turns what the user gives, a list of layers or a `Model`, into chunks for the stages."""
