"""The process that takes requests from clients, and keeps the replicas alive."""
