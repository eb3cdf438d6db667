"""The operations that models are made of: one signature each, several back ends."""
