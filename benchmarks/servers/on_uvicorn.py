"""`create_app` on plain uvicorn, as someone's own service would run it."""

import os
import sys
from pathlib import Path

import uvicorn
import uvloop

import asyncnnfw
from asyncnnfw.serve import create_app


async def main(model: Path, port: int) -> None:
    async with asyncnnfw.open_session(model) as session:
        app = create_app({model.stem: session})
        await uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning")).serve()


if __name__ == "__main__":
    uvloop.run(main(Path(os.environ["MODEL"]), int(sys.argv[1])))
