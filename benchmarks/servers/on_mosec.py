"""mosec, on bodies with no envelope: the bytes of one row, or its numbers as a JSON array."""

import os
import struct

import batches
import mosec
import numpy as np
import orjson


class Binary(mosec.Worker):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: list[bytes]) -> list[np.ndarray]:
        rows = np.frombuffer(b"".join(data), np.float32).reshape(len(data), -1)
        return list(batches.run(rows))

    def serialize(self, data: np.ndarray) -> bytes:
        return data.tobytes()


class Json(Binary):
    def deserialize(self, data: bytes) -> bytes:
        values = orjson.loads(data)
        return struct.Struct(f"{len(values)}f").pack(*values)

    def serialize(self, data: np.ndarray) -> bytes:
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)


class OwnJson(mosec.Worker):
    """mosec reads and writes with the standard library, unless a worker does so itself."""

    def forward(self, data: list[list[float]]) -> list[list[float]]:
        return batches.run(np.array(data, np.float32)).tolist()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(
        {"binary": Binary, "JSON": Json, "own JSON": OwnJson}[os.environ["BODY"]],
        num=int(os.environ["WORKERS"]),
        max_batch_size=int(os.environ["BATCH"]),
        max_wait_time=1,
    )
    server.run()
