"""The Open Inference Protocol's messages, to and from arrays. Nothing here knows of a transport."""
