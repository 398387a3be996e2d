"""Enterprises, organizations, members, projects, policies and API keys."""
