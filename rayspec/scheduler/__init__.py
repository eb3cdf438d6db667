"""Decides what each step of a replica runs. The package uses neither torch nor Ray, and is given its clock."""
