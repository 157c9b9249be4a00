"""A FastAPI server that does nothing: `python yardstick.py PORT`. Round trips are held to it."""

import sys

import uvicorn
from fastapi import FastAPI, Request, Response

from gradmill_worker.allocator import keep_freed_memory

app = FastAPI()


@app.post("/empty")
async def empty() -> dict[str, str]:
    return {}


@app.post("/echo")
async def echo(request: Request) -> Response:
    return Response(await request.body(), media_type=request.headers["content-type"])


if __name__ == "__main__":
    # As in the service. Page faults would otherwise be most of a large echo, and flatter us.
    keep_freed_memory()
    uvicorn.run(app, port=int(sys.argv[1]), loop="uvloop", http="httptools", access_log=False)
