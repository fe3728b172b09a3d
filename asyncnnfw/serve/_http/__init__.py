"""Serves the protocol over HTTP, with an ASGI app and the server that the command runs it on."""
