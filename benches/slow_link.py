"""A proxy between two loopback ports: 20 Mbit/s each way for all connections together, and 50 ms round trips."""

import asyncio
import sys

BYTES_A_SECOND = 20e6 / 8
ONE_WAY = 0.025


class Wire:
    def __init__(self) -> None:
        self.free_at = 0.0

    async def carry(self, source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        clock = asyncio.get_running_loop().time
        # Holds about what is in flight on such a link.
        travelling: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(16)

        async def deliver() -> None:
            while True:
                due, chunk = await travelling.get()
                await asyncio.sleep(due - clock())
                if not chunk:
                    return target.close()
                target.write(chunk)

        delivery = asyncio.create_task(deliver())
        while True:
            try:
                chunk = await source.read(1 << 14)
            except ConnectionError:
                chunk = b""
            self.free_at = max(self.free_at, clock()) + len(chunk) / BYTES_A_SECOND
            await travelling.put((self.free_at + ONE_WAY, chunk))
            if not chunk:
                return await delivery


async def main(port: int, target: int) -> None:
    up, down = Wire(), Wire()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # TCP's handshake.
        await asyncio.sleep(2 * ONE_WAY)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2])))
