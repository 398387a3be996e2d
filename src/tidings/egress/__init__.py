"""Outbound HTTP: the policies for URLs, IP addresses and headers, and the client that sends requests."""
