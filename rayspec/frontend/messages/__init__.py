"""A conversation's messages, in the one form that all protocols share."""
