"""Grouping a kernel's failures, and naming the mistake behind each group."""
