"""Serves generators on the completion routes of OpenAI's API."""
