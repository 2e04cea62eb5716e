"""A TCP proxy on loopback that delays both directions: `python benchmarks/delay_proxy.py PORT TARGET_HOST DELAY_S`"""

import asyncio
from contextlib import suppress

import typer


async def copy_with_delay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float) -> None:
    """Write each chunk `delay_s` after it was read. Reading continues meanwhile, so throughput is not limited."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue()

    async def write_chunks() -> None:
        while item := await queue.get():
            await asyncio.sleep(item[0] - loop.time())
            writer.write(item[1])
        writer.close()

    task = asyncio.create_task(write_chunks())
    with suppress(OSError):
        while data := await reader.read(2**16):
            queue.put_nowait((loop.time() + delay_s, data))
    queue.put_nowait(None)
    await task


async def run_proxy(port: int, target_host: str, delay_s: float) -> None:
    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            target_reader, target_writer = await asyncio.open_connection(target_host, port)
            await asyncio.gather(
                copy_with_delay(reader, target_writer, delay_s), copy_with_delay(target_reader, writer, delay_s)
            )
        writer.close()

    await (await asyncio.start_server(handle_connection, "127.0.0.1", port)).serve_forever()


def main(port: int, target_host: str, delay_s: float) -> None:
    """Forward 127.0.0.1:PORT to TARGET_HOST:PORT."""
    asyncio.run(run_proxy(port, target_host, delay_s))


if __name__ == "__main__":
    typer.run(main)
