"""Asking the ranks what they do and did."""
