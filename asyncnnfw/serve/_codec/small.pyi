from asyncnnfw import Outputs
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._codec.requests import RequestOptions

def read(
    body: bytes | bytearray, json_size: bytes | None
) -> tuple[dict[str, Array], RequestOptions] | None: ...
def write(
    model: str, options: RequestOptions, outputs: Outputs, limit: int
) -> tuple[list[bytes | memoryview], int, int | None] | None: ...
