"""The Ray session, the embedded cluster, and what all the actors use of Ray."""
