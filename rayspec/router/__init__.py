"""Decides which replica runs which request, and when. This package uses no Ray, so the simulator runs the same code.

Start with `dispatcher.py`, which follows a request from its arrival to its last output. `placement.py` chooses the
replica, by a policy from `policies.py`.
"""
