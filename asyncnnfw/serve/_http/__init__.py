"""The protocol over HTTP: an ASGI app, and the server that the command puts in front of it."""
