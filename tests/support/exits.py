"""A program that ends badly on purpose: `python exits.py MODEL ENGINE HOW DELAY`."""

import asyncio
import os
import signal
import sys
import threading
import time

import numpy as np

import asyncnnfw

WAYS = ("return", "exit", "interrupt", "loop stops", "thread", "loading")
model, engine, how, delay = sys.argv[1:] if __name__ == "__main__" else [""] * 4


async def start_load():
    session = await asyncnnfw.open_session(model, engine=engine, workers=2)
    request = [np.ones([n or 1 for n in info.shape], info.dtype) for info in session.inputs]

    async def caller():
        while True:
            await session.run(request)
            if how == "exit" and time.monotonic() > end:
                sys.exit(0)

    end = time.monotonic() + float(delay)
    return [asyncio.create_task(caller()) for _ in range(32)]


async def main(ready=None):
    if how == "loading":
        tasks = [asyncio.create_task(start_load())]
        return await asyncio.sleep(float(delay) * 5)
    tasks = await start_load()
    await asyncio.sleep(float(delay))
    if how == "interrupt":
        os.kill(os.getpid(), signal.SIGINT)
    if ready:
        ready.set()
    if how in ("exit", "interrupt", "thread"):
        await asyncio.wait(tasks)


if __name__ == "__main__":
    if how == "loop stops":
        asyncio.new_event_loop().run_until_complete(main())
    elif how == "thread":
        ready = threading.Event()
        threading.Thread(target=asyncio.run, args=[main(ready)], daemon=True).start()
        assert ready.wait(60)
    elif how == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            sys.exit(0)
        sys.exit("the interrupt was lost")
    else:
        asyncio.run(main())
