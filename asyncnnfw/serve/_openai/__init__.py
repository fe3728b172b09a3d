"""Generators behind the completion routes of OpenAI's API."""
